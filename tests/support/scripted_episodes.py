"""Episodes whose observations are set beforehand, and the naive way to play them."""

from concurrent.futures import Future
from dataclasses import replace

from opsd.data import as_png
from opsd.models import encode, encode_observation
from opsd.rollout import turn_seed
from opsd.types import Exchange, FinishReason, ImageSlot, ImageSource, Message, Observation, Transcript, View
from tests.support.checkpoints import EOS
from tests.support.games import picture


def shown(*parts):
    """Make a user's turn, in which a number stands for a picture."""
    message = Message("user", tuple(part if isinstance(part, str) else ImageSlot() for part in parts))
    images = tuple(ImageSource(as_png(picture(part))) for part in parts if not isinstance(part, str))
    return Observation((message,), images)


def prompt_of(family, *parts, image_budget=None):
    question = shown(*parts)
    return encode(family, View(question.messages, question.images, image_budget=image_budget))


def observation_after(family, prompt, ids, parts):
    """Encode a user's turn that answers the sampled `ids`."""
    reason = FinishReason.STOP_ID if ids[-1] == EOS else FinishReason.LENGTH
    exchange = Exchange(ids, reason, "", Message("assistant", ("",)), observation=shown(*parts))
    return replace(encode_observation(family, prompt.view, exchange), origin=prompt.origin)


class ScriptedEpisode:
    """An `Episode` that answers its turns with the observations of `script`, each given as the parts for `shown`."""

    def __init__(self, family, prompt, seed, script, on_turn=lambda episode: None):
        """`on_turn` is told of each turn's end. If it returns a future, the observation waits for that."""
        self.prompt = prompt
        self.transcript = Transcript.of(())
        self.turns = []
        self.has_ended = False
        self._family = family
        self._seed = seed
        self._script = script
        self._on_turn = on_turn

    @property
    def turn_seed(self):
        return turn_seed(self._seed, len(self.turns))

    @property
    def turn_cap(self):
        return 6 - len(self.turns) % 3

    def end_turn(self, turn):
        self.turns.append(turn)
        self.transcript = self.transcript.with_turn(turn.ids)
        self._answer = self._on_turn(self)
        if self._answer is None:
            self._answer = Future()
            self._answer.set_result(None)
        return self._answer

    def observe(self):
        assert self._answer.done()
        if len(self.turns) > len(self._script):
            self.has_ended = True
            return None
        parts = self._script[len(self.turns) - 1]
        observation = observation_after(self._family, self.prompt, self.turns[-1].ids, parts)
        self.transcript = self.transcript.with_observation(observation)
        return observation


def play_naively(engine, episodes, settings):
    """Sample each turn alone, as a completion of the whole history."""
    for episode in episodes:
        while not episode.has_ended:
            history = episode.prompt.followed_by(episode.transcript)
            ((turn,),) = engine.sample([history], [[episode.turn_seed]], settings.for_turn(episode.turn_cap))
            episode.end_turn(turn).result()
            episode.observe()


def turns_of(episodes):
    assert all(episode.has_ended for episode in episodes)
    return [[(turn.ids, turn.finish_reason) for turn in episode.turns] for episode in episodes]
