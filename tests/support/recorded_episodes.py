"""Episodes that are written out and not played, since a random model makes no calls. An id is a byte of a text."""

from opsd.data import as_png
from opsd.types import (
    Call,
    EpisodeRecord,
    Exchange,
    FinishReason,
    Grades,
    ImageSlot,
    ImageSource,
    Message,
    Observation,
    Rollout,
    Routed,
    Trajectory,
)
from tests.support import checkpoints

TOKENIZER = checkpoints.byte_tokenizer()


def ids_of(text):
    return tuple(TOKENIZER.encode(text))


def observed(*texts, pictures=(), role="user"):
    """Make an observation with a message for each text. The first message opens with the pictures."""
    slots = (ImageSlot(),) * len(pictures)
    messages = [Message(role, (*slots, texts[0])), *(Message(role, (text,)) for text in texts[1:])]
    return Observation(tuple(messages), tuple(ImageSource(as_png(picture)) for picture in pictures))


def turn(text, observation=None, calls=(), results=(), finish_reason=FinishReason.STOP_ID):
    reply = Message("assistant", (text,), calls=tuple(calls))
    return Exchange(ids_of(text), finish_reason, text, reply, tuple(results), observation)


def episode(*turns, finish_reason=FinishReason.ENVIRONMENT, opening=None, **outcome):
    ids = ()
    loss_mask = ()
    for exchange in turns:
        read = ids_of(exchange.observation.text) if exchange.observation else ()
        ids += exchange.ids + read
        loss_mask += (True,) * len(exchange.ids) + (False,) * len(read)
    return Trajectory(ids, loss_mask, finish_reason, episode=EpisodeRecord(opening, turns, **outcome))


def rollout_of(*trajectories, demonstration=None):
    return Rollout(
        id="row",
        source="",
        prompt_tokens=3,
        teacher_tokens=3,
        trajectories=trajectories,
        demonstration=demonstration,
        texts=[trajectory.episode.exchanges[-1].text for trajectory in trajectories],
        cites_hint=[False] * len(trajectories),
        grades=Grades([], {}, []),
        routed=Routed([], {}, [], []),
    )


def calculation():
    """Make an episode with a call that succeeds, one that cannot be read, and one in the last turn that is not run."""
    calls = [Call("add", '{"a": 1, "b": 2}'), Call("", "{}", problem="it is not JSON")]
    return episode(
        turn("Add.", observed("3", "Error", role="tool"), calls, results=[True, False]),
        turn("Again.", calls=calls[:1]),
        finish_reason=FinishReason.TURNS,
        reward=0.5,
    )
