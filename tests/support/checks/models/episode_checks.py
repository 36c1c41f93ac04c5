"""Scripted episodes, and checks that the native engine plays them as if it read each history again for every turn."""

import random
import zlib
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import torch

from opsd.config import RolloutSettings
from opsd.data import as_png
from opsd.models import encode
from opsd.rollout.native.episode_scheduler import EpisodeScheduler
from opsd.rollout.native.kv_cache import KVCache
from opsd.types import ImageSlot, ImageSource, Message, Transcript, View
from tests.support import checkpoints
from tests.support.checks.models.decoding_checks import DECODERS, with_runner
from tests.support.files import write_rows_for
from tests.support.games import picture
from tests.support.graphs import counting_runner
from tests.support.parts import make_groups, make_models

# As `DECODERS`, with the families whose images are laid out otherwise.
PLAYERS = DECODERS | {
    "Qwen3-VL": (checkpoints.qwen3_vl, ("image",), {}),
    "Qwen3.5 with experts": (partial(checkpoints.qwen3_vl, model_type="qwen3_5_moe"), ("image",), {}),
    "SmolVLM": (checkpoints.smolvlm, ("image",), {}),
}


def answered():
    future = Future()
    future.set_result(None)
    return future


class ScriptedEpisode:
    """An `Episode` whose observations and caps depend on all of the turn before them."""

    def __init__(self, player, prompt, seed, call):
        self.prompt = prompt
        self.transcript = Transcript.of(())
        self.turns = []
        self.seed = seed
        self.has_ended = False
        self._player = player
        self._call = call

    @property
    def turn_seed(self):
        return 100 * self.seed + len(self.turns)

    @property
    def turn_cap(self):
        return min(self._room, (1, 5, 12, 26)[(self.seed + len(self.turns)) % 4])

    def end_turn(self, turn):
        self.turns.append(turn)
        self.transcript = self.transcript.with_turn(turn.ids)
        self._future = self._call(self)
        return self._future

    def observe(self):
        assert self._future.done()
        assert not self.has_ended
        observation = self._player.observation(zlib.crc32(repr(self.turns[-1].ids).encode()) + self.seed)
        if len(self.turns) == 2 + self.seed % 3 or len(observation) >= self._room:
            self.has_ended = True
            return None
        self.transcript = self.transcript.with_observation(observation)
        return observation

    @property
    def _room(self):
        return self._player.settings.max_new_tokens - len(self.transcript)


class Player:
    """A tiny model, and three scripted episodes for each of a few prompts."""

    def __init__(self, name, folder, settings=None, **devices):
        build, media, model_settings = PLAYERS[name]
        checkpoint = build(folder / "model", stop_ids=checkpoints.MANY_STOP_IDS[:12])
        models = make_models(checkpoint, model_settings | (settings or {}), **devices)
        self.engine = models.rollout_engine
        self.prompts = [group.student for group in make_groups(models, write_rows_for(media, folder))[:3]]
        self.settings = RolloutSettings(max_new_tokens=200, stop=["e"])
        self._sees_images = bool(media)
        self._observations = {}

    def observation(self, checksum):
        """Return one of a few observations, of which some have one or two images if the model takes any."""
        number = checksum % 7
        if number not in self._observations:
            images = [ImageSource(as_png(picture(17 * number + n))) for n in range(number % 3 * self._sees_images)]
            message = Message("user", (*[ImageSlot()] * len(images), "Heard." * (number % 2) + str(number)))
            self._observations[number] = encode(self.engine.backbone.family, View((message,), tuple(images)))
        return self._observations[number]

    def episodes(self, call=lambda _: answered()):
        """`call` gives the future of an episode whose turn has ended."""
        prompts = [prompt for prompt in self.prompts for _ in range(3)]
        return [ScriptedEpisode(self, prompt, seed, call) for seed, prompt in enumerate(prompts)]

    def play(self, engine=None, call=lambda _: answered(), prefill=None, **settings):
        episodes = self.episodes(call)
        (engine or self.engine).play(episodes, self.settings.model_copy(update=settings), prefill)
        assert all(episode.has_ended for episode in episodes)
        return episodes

    def play_naively(self, **changes):
        """Sample each turn alone, as a completion of all that came before it."""
        settings = self.settings.model_copy(update=changes)
        episodes = self.episodes()
        for episode in episodes:
            while not episode.has_ended:
                history = episode.prompt.followed_by(episode.transcript)
                ((turn,),) = self.engine.sample([history], [[episode.turn_seed]], settings.for_turn(episode.turn_cap))
                episode.end_turn(turn)
                episode.observe()
        return episodes


def observed_picture(family):
    """Encode an observation that is nearly all image."""
    image = ImageSource(as_png(picture(60).resize((112, 84))))
    return encode(family, View((Message("user", (ImageSlot(),)),), (image,)))


def turns_of(episodes):
    return [episode.turns for episode in episodes]


def watch_preemptions(monkeypatch):
    """Return a set that gains, for each episode that is preempted, what it was doing."""
    states = set()
    preempt = EpisodeScheduler._preempt

    def watched(scheduler, sample):
        states.add("decoding" if sample in scheduler.running else "paused" if sample.has_ended else "answered")
        preempt(scheduler, sample)

    monkeypatch.setattr(EpisodeScheduler, "_preempt", watched)
    return states


def assert_episodes_equal_the_naive_ones(player, monkeypatch, rounds=2, **settings):
    """Check the engine as it comes, under recorded steps, and in small caches. Return what was preempted."""
    # New memory may hold anything.
    monkeypatch.setattr("opsd.rollout.native.runner.KVCache", lambda pool: KVCache(pool.fill_(torch.nan)))
    naive = player.play_naively(**settings)
    expected = turns_of(naive)
    assert any(episode.transcript.image_observations for episode in naive) == bool(player.observation(1).images)
    assert turns_of(player.play(**settings)) == expected
    recorded = with_runner(player.engine, counting_runner(player.engine.backbone), burst=8)
    assert turns_of(player.play(recorded, **settings)) == expected

    preempted = watch_preemptions(monkeypatch)
    state_tokens = player.engine.backbone.family.recurrent_state_tokens
    least = max(map(len, player.prompts)) + player.settings.max_new_tokens + 16 * state_tokens
    rng = random.Random(0)
    for _ in range(rounds):
        engine = replace(player.engine, burst=rng.choice([1, 3, 8]), headroom=1, prefill_tokens=rng.choice([1, 500]))
        engine = with_runner(engine, page_size=rng.choice([2, 5]))
        budget = least + rng.randrange(100)
        assert turns_of(player.play(engine, max_cache_tokens=budget, **settings)) == expected
    return preempted
