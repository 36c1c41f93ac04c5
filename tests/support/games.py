"""Deterministic environments that a random model can play, and the rows that they need."""

import itertools
import zlib

from PIL import Image
from transformers import AutoProcessor

from tests.support.files import write_rows


class Echo:
    """Answers each turn by its checksum, until the row's `turns` have been taken."""

    def reset(self, turns, opening=None, **row):
        self.turns = turns
        self.replies = []
        return opening

    def step(self, reply):
        self.replies.append(reply)
        if len(self.replies) == self.turns:
            return None
        return self._answer(zlib.crc32(reply.encode()))

    def get_reward(self):
        return zlib.crc32("".join(self.replies).encode()) % 3 / 2

    def _answer(self, checksum):
        return f"Heard {checksum % 10 ** (1 + checksum % 5)}."


class Gallery(Echo):
    """Answers most turns with a picture too, whose size and colours depend on the turn."""

    def _answer(self, checksum):
        text = {"type": "text", "text": super()._answer(checksum)}
        if checksum % 4 == 0:
            return [text]
        return [{"type": "image", "image": picture(checksum)}, text]


class Unscored:
    """`Echo` without its reward."""

    reset = Echo.reset
    step = Echo.step
    _answer = Echo._answer


class Shuffled(Echo):
    """Opens every episode of a process differently."""

    openings = itertools.count()

    def reset(self, turns, **row):
        super().reset(turns)
        return f" Deal {next(self.openings) ** 3}."


class Fragile(Echo):
    """Breaks in an instance's second episode."""

    episodes = 0

    def reset(self, **row):
        self.episodes += 1
        return super().reset(**row)

    def step(self, reply):
        if self.episodes > 1:
            raise RuntimeError("worn out")
        return super().step(reply)


def picture(checksum):
    size = (30 + checksum % 61, 30 + checksum % 47)
    ramp = Image.linear_gradient("L")
    bands = [ramp.rotate(checksum % angles).resize(size) for angles in (360, 101, 17)]
    return Image.merge("RGB", bands)


def write_game_rows(folder, turns=(4, 1, 3, 1), with_images=False):
    """Write a row for each number of turns. Every other row has an opening, and with images every third a picture."""
    rows = []
    for number, count in enumerate(turns):
        row = {"id": f"game{number}", "prompt": f"Play game {number}.", "turns": count}
        row["teacher_prompt"] = f"Play game {number}. It has {count} turns."
        if number % 2 == 0:
            row["opening"] = " You begin."
        if with_images and number % 3 == 0:
            picture(number + 1).save(folder / f"{number}.png")
            row["images"] = [f"{number}.png"]
        rows.append(row)
    return write_rows(folder / "games.jsonl", rows)


def sharpen(checkpoint, side=80):
    """Make a Qwen-VL checkpoint's processor scale small images up, so that it makes more tokens of each."""
    processor = AutoProcessor.from_pretrained(checkpoint)
    processor.image_processor.size = {"shortest_edge": side**2, "longest_edge": 2 * side**2}
    processor.save_pretrained(checkpoint)
