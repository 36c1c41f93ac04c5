"""Checks of episodes on the plain path: of the engine's turns, and of the forward that trains on them."""

import torch

from opsd.batching import pack
from opsd.config import RolloutSettings
from opsd.data import load_image
from opsd.types import Transcript
from tests.support.checkpoints import EOS
from tests.support.oracle import completion_logits, load_plain
from tests.support.parts import make_models
from tests.support.scripted_episodes import ScriptedEpisode, observation_after, play_naively, prompt_of, turns_of

SETTINGS = RolloutSettings(max_new_tokens=1000)
TEXT_SCRIPTS = [[["Higher."], ["No, that is far too high."], ["?"]], [], [["Lower."]]]
IMAGE_SCRIPTS = [[[7, "Look."], ["Again."], ["Both: ", 59, 40]], [["No."], [46], ["Yes."]], []]
# Each later picture is larger than those before it in some direction, so that the earlier ones are padded.
PICTURE_HISTORIES = [
    (["Begin."], [[1, "Look."], ["Again."], ["Closer: ", 59]]),
    ([2, "Begin."], [["No."], [46], ["Both: ", 60, 182]]),
]


def plain_engine(checkpoint):
    return make_models(checkpoint, {"train.backbone": "plain"}).rollout_engine


def make_episodes(family, on_turn=lambda episode: None):
    """Make three episodes for each of two prompts. They have pictures if the model takes any."""
    if family.modalities:
        prompts = [prompt_of(family, 3, "What is this?"), prompt_of(family, "Guess.")]
        scripts = [*TEXT_SCRIPTS[:2], IMAGE_SCRIPTS[0], *IMAGE_SCRIPTS[1:], TEXT_SCRIPTS[0]]
    else:
        prompts = [prompt_of(family, "What is this?"), prompt_of(family, "Guess.")]
        scripts = TEXT_SCRIPTS * 2
    return [ScriptedEpisode(family, prompts[seed // 3], seed, script, on_turn) for seed, script in enumerate(scripts)]


def assert_plays_as_naively(engine, make=make_episodes, settings=SETTINGS):
    played = make(engine.backbone.family)
    expected = make(engine.backbone.family)
    engine.play(played, settings)
    play_naively(engine, expected, settings)
    assert turns_of(played) == turns_of(expected)


def history_of(family, question, script):
    """Return a prompt and a transcript. Its turns are text, so that a processor can be given the whole history."""
    prompt = prompt_of(family, *question)
    turn = (*family.tokenizer.encode("So it is", add_special_tokens=False), EOS)
    transcript = Transcript.of(turn)
    steps = [(prompt, turn)]
    for parts in script:
        observation = observation_after(family, prompt, turn, parts)
        transcript = transcript.with_observation(observation).with_turn(turn)
        steps.append((observation, turn))
    return prompt, transcript, steps


@torch.no_grad()
def trained_logits(backbone, prompt, transcript):
    hidden = backbone(packed=pack([(prompt, [transcript])]))
    return backbone.head.logits(transcript.at_loss_ids(hidden))


@torch.no_grad()
def logits_by_the_processor(checkpoint, family, steps):
    """Give the processor and the model all that comes before each turn at once, as one prompt."""
    model = load_plain(checkpoint, torch.float32)
    text = ""
    pictures = []
    logits = []
    for read, turn in steps:
        text += read.text
        pictures += [load_image(source) for source in read.view.images]
        media = {"images": [pictures]} if pictures else {}
        inputs = family.processor(text=[text], add_special_tokens=False, return_tensors="pt", **media)
        logits.append(completion_logits(model, inputs, turn))
        text += family.tokenizer.decode(turn)
    return torch.cat(logits)


def assert_trains_on_pictures_as_the_processor_shows_them(checkpoint, backbone):
    for question, script in PICTURE_HISTORIES:
        prompt, transcript, steps = history_of(backbone.family, question, script)
        expected = logits_by_the_processor(checkpoint, backbone.family, steps)
        torch.testing.assert_close(trained_logits(backbone, prompt, transcript), expected, rtol=0, atol=1e-4)
