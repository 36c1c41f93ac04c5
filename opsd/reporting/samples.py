"""The record of an explained step, from which the report shows samples token by token.

It has what the student and the teacher saw of the step's first examples, and each token's probabilities and divergence.
All sizes are capped.
"""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from PIL import Image

from opsd.data import as_plain_message, load_image, load_video
from opsd.errors import blame
from opsd.reporting.episode_excerpts import Excerpt, make_excerpt
from opsd.reporting.sample_files import SampleRecord
from opsd.reporting.shortening import shortened
from opsd.reporting.token_details import TokenDetail, TokenDetails
from opsd.types import Completion, Example, ImageSource, Rollout, Trajectory, VideoSource, View

MAX_COMPLETIONS = 2  # of a prompt's samples
MAX_TOKENS = 512  # of a completion
MAX_PICTURES = 4  # of the student's prompt, and of the teacher's
PICTURE_SIDE = 448  # pixels
MAX_OBSERVED_PICTURES = 8  # of an episode
OBSERVED_PICTURE_SIDE = 320
HEAVIEST_TOKEN_IDS = 100  # how many of the ids with the most loss are recorded


def build_samples_record(
    step: int,
    examples: Sequence[Example],
    rollouts: Sequence[Rollout],
    details: TokenDetails,
    tokenizer: Any,
) -> SampleRecord:
    """Build the JSON record from which the report shows a step's samples token by token.

    Args:
        step: The step's number.
        examples: The step's first examples, which are the ones to show.
        rollouts: The step's rollouts, in the same order. Any beyond `examples` are ignored.
        details: The per-token values that training gathered.
        tokenizer: The student's tokenizer.
    """
    describer = _Describer(details, tokenizer)
    example_records = []
    first_index = 0  # a step numbers each example's samples in turn, followed by its demonstration
    for example, rollout in zip(examples, rollouts, strict=False):
        example_records.append(describer.describe_example(example, rollout, first_index))
        first_index += len(rollout.trajectories)
        if rollout.demonstration:
            first_index += 1

    heaviest_tokens = [
        {"id": token_id, "text": tokenizer.decode([token_id]), "loss": loss, "count": count}
        for token_id, loss, count in details.heaviest(HEAVIEST_TOKEN_IDS)
    ]
    return {
        "step": step,
        "examples": example_records,
        "pictures": describer.pictures,
        "loss": float(details.loss.sum()),
        "heaviest": heaviest_tokens,
    }


@dataclass
class _Describer:
    """A builder of one step's example records, which stores each picture once and refers to it by index."""

    details: TokenDetails
    tokenizer: Any
    pictures: list[str] = field(default_factory=list)  # JPEG files in base64
    # The indices in `pictures`, by source and thumbnail size. The student and the teacher often see the same ones.
    _indices: dict[tuple[ImageSource | VideoSource, int], list[int]] = field(default_factory=dict)

    def describe_example(self, example: Example, rollout: Rollout, first_index: int) -> dict[str, Any]:
        """Describe an example: both prompts, its first few distinct samples, and its demonstration if it has one.

        `first_index` is the index of the example's first sample among all of the step's.
        """
        trajectories = list(rollout.trajectories)
        if rollout.demonstration:
            trajectories.append(rollout.demonstration)
        # The episode counts too, since equal turns after another opening or observation have other probabilities.
        contents = [(trajectory.ids, trajectory.episode) for trajectory in trajectories]

        def describe(index: int) -> dict[str, Any]:
            """Describe one trajectory, drawing on the details of all that equal it."""
            equal_indices = [
                first_index + offset for offset, content in enumerate(contents) if content == contents[index]
            ]
            return self._describe_completion(trajectories[index], equal_indices)

        distinct_contents = dict.fromkeys(contents[: len(rollout.trajectories)])
        shown_indices = [contents.index(content) for content in distinct_contents][:MAX_COMPLETIONS]
        completions = [describe(index) | rollout.verdict(index) for index in shown_indices]
        if rollout.demonstration:
            completions.append(describe(-1) | {"reference": True})

        with blame(example.origin):
            student = self._describe_prompt(example.student, rollout.prompt_tokens)
            teacher = self._describe_prompt(example.teacher, rollout.teacher_tokens) if example.teacher_role else None
        return {
            "id": shortened(str(example.id)),
            "answer": shortened(" | ".join(example.answers)),
            "student": student,
            "teacher": teacher,
            "completions": completions,
        }

    def _describe_completion(self, trajectory: Trajectory, indices: Sequence[int]) -> dict[str, Any]:
        """Describe a trajectory's tokens, from the details of the equal samples at `indices`.

        For an episode, the tokens are those of its shown turns, one turn after another.
        """
        ids = trajectory.loss_ids
        if not trajectory.episode:
            return {"tokens": self._describe_tokens(ids, indices, 0, MAX_TOKENS), "length": len(ids)}
        excerpt = make_excerpt(trajectory)
        tokens = []
        for turn in excerpt.turns:
            tokens += self._describe_tokens(turn.exchange.ids, indices, turn.start, turn.shown_tokens)
        return {"tokens": tokens, "length": len(ids), "episode": self._describe_episode(excerpt)}

    def _describe_episode(self, excerpt: Excerpt) -> dict[str, Any]:
        """Return an excerpt's record, with thumbnails of the first images in its opening and its observations."""
        observations = [excerpt.opening] + [turn.exchange.observation for turn in excerpt.turns]
        pictures_left = MAX_OBSERVED_PICTURES
        galleries = []
        for observation in observations:
            images = observation.images if observation else ()
            indices = [self._picture_indices(source, OBSERVED_PICTURE_SIDE)[0] for source in images[:pictures_left]]
            pictures_left -= len(indices)
            galleries.append({"pictures": indices, "images": len(images)})

        opening_gallery, *turn_galleries = galleries
        turns = [turn.record | gallery for turn, gallery in zip(excerpt.turns, turn_galleries, strict=True)]
        return excerpt.record | opening_gallery | {"turns": turns}

    def _describe_prompt(self, view: View, token_count: int) -> dict[str, Any]:
        """Describe the prompt that the student or the teacher saw: its text, its length and its first pictures."""
        turns: list[tuple[str, str]] = []
        if view.tools:
            turns.append(("tools", view.tools))
        for message in map(as_plain_message, view.messages):
            text = "".join(part if isinstance(part, str) else f"[{part.kind}]\n" for part in message.parts)
            turns.append((message.role, text))
        if view.prefill:
            turns.append(("assistant", view.prefill))
        if len(turns) == 1:
            _, prompt = turns[0]  # a lone message needs no role
        else:
            prompt = "\n\n".join(f"{role}: {text}" for role, text in turns)

        # A generator, so that media beyond the limit are never loaded.
        all_pictures = (index for source in view.media for index in self._picture_indices(source))
        pictures = list(islice(all_pictures, MAX_PICTURES))
        return {"prompt": shortened(prompt), "tokens": token_count, "pictures": pictures, "media": len(view.media)}

    def _picture_indices(self, source: ImageSource | VideoSource, side: int = PICTURE_SIDE) -> list[int]:
        """Return the indices in `pictures` of an image's or a video's thumbnails, adding them on first use.

        A video is shown by a few frames spread over its whole length.
        """
        if (source, side) not in self._indices:
            frames = [load_image(source)] if isinstance(source, ImageSource) else load_video(source).frames
            stride = math.ceil(len(frames) / MAX_PICTURES)
            shown_frames = frames[::stride]
            first_index = len(self.pictures)
            self._indices[source, side] = list(range(first_index, first_index + len(shown_frames)))
            self.pictures += [thumbnail(frame, side) for frame in shown_frames]
        return self._indices[source, side]

    def _describe_tokens(self, ids: Completion, indices: Sequence[int], start: int, count: int) -> list[dict[str, Any]]:
        """Describe the first `count` of `ids`, which begin at position `start` in the equal samples at `indices`."""
        details = self.details.of_samples(indices, start, count)
        texts = token_texts(self.tokenizer, ids)[:count]
        return [self._describe_token(text, details.get(position)) for position, text in enumerate(texts)]

    def _describe_token(self, text: str, detail: TokenDetail | None) -> dict[str, Any]:
        """Describe one token by its text, and by whichever probabilities and divergence training computed for it."""
        token: dict[str, Any] = {"text": text}
        if detail:
            token["student"] = _rounded(detail.student)
            if detail.teacher is not None and detail.divergence is not None:
                token |= {"teacher": _rounded(detail.teacher), "divergence": _rounded(detail.divergence)}
            if detail.preferred:
                token["preferred"] = [
                    [self.tokenizer.decode([token_id]), _rounded(probability)]
                    for token_id, probability in detail.preferred
                ]
        return token


def token_texts(tokenizer: Any, ids: Completion) -> list[str]:
    """Return the text of each token. A character that takes several tokens is given to the last of them.

    The tokenizers library's `DecodeStream` is not used, since it raises where a stray byte makes SentencePiece's
    decoder take back the bytes before it.
    """
    decode = partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=False)
    texts = []
    context_start = 0  # decoding starts a little early, since earlier tokens decide whether a space is stripped
    pending_start = 0  # the first token whose text has not been given out yet
    for end in range(1, len(ids) + 1):
        text = decode(ids[context_start:end])
        is_mid_character = text.endswith("\N{REPLACEMENT CHARACTER}") and end < len(ids)
        if is_mid_character:
            texts.append("")
            continue
        context_text = decode(ids[context_start:pending_start])
        texts.append(text[len(context_text) :])
        context_start = pending_start
        pending_start = end
    return texts


def _rounded(number: float) -> float:
    """Round a number to four significant digits, to keep the record small."""
    return float(f"{number:.4g}")


def thumbnail(picture: Image.Image, side: int = PICTURE_SIDE) -> str:
    """Shrink a picture to at most `side` pixels each way, and return it as a JPEG file in base64."""
    small = picture.copy()
    small.thumbnail((side, side))
    file = io.BytesIO()
    small.save(file, "JPEG", quality=80)
    return base64.b64encode(file.getvalue()).decode()
