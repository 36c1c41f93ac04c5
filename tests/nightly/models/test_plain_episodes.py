"""Episodes on the plain path, for each family and for each architecture that opsd has no code for."""

import pytest
import torch

from opsd.errors import UserError
from opsd.models import encode
from opsd.types import Transcript
from tests.support import architectures, families
from tests.support.checkpoints import EOS, MANY_STOP_IDS
from tests.support.checks.models.plain_episodes import (
    PICTURE_HISTORIES,
    SETTINGS,
    TEXT_SCRIPTS,
    assert_plays_as_naively,
    assert_trains_on_pictures_as_the_processor_shows_them,
    history_of,
    logits_by_the_processor,
    plain_engine,
    trained_logits,
)
from tests.support.files import write_rows_for
from tests.support.parts import make_models, read_examples
from tests.support.scripted_episodes import ScriptedEpisode, observation_after, prompt_of

BUILDERS = architectures.BUILDERS | {name: build for name, (build, _) in families.BUILDERS.items()}
TESTED_APART = {"paligemma", "mllama"}  # the first is refused at the start


@pytest.mark.parametrize("name", sorted(BUILDERS.keys() - TESTED_APART))
def test_episodes_are_played_and_trained_on_as_by_the_models_own_code(tmp_path, name):
    checkpoint = BUILDERS[name](tmp_path, stop_ids=MANY_STOP_IDS)
    engine = plain_engine(checkpoint)
    family = engine.backbone.family
    assert family.cache_resumes == (name not in ("mamba", "minimax"))
    assert_plays_as_naively(engine)
    if family.modalities and family.tiles_images_singly:
        assert_trains_on_pictures_as_the_processor_shows_them(checkpoint, engine.backbone)


@pytest.mark.parametrize("name", ["llava_onevision", "qwen2_5_vl", "qwen3_vl"])
def test_both_paths_agree_on_pictures_that_follow_a_video_or_several_images(tmp_path, name):
    """LLaVA-OneVision's processor is no reference for the whole history, since it would tile the images otherwise."""
    checkpoint = BUILDERS[name](tmp_path / "model")
    backbones = [make_models(checkpoint).student.network, plain_engine(checkpoint).backbone]
    assert backbones[0].capabilities.packs_samples
    turn = (5, 6, EOS)
    for example in read_examples(write_rows_for(("image", "frames"), tmp_path)):
        logits = []
        for backbone in backbones:
            prompt = encode(backbone.family, example.student)
            transcript = Transcript.of(turn)
            for parts in PICTURE_HISTORIES[1][1]:
                observation = observation_after(backbone.family, prompt, turn, parts)
                transcript = transcript.with_observation(observation).with_turn(turn)
            logits.append(trained_logits(backbone, prompt, transcript))
        torch.testing.assert_close(*logits, rtol=0, atol=1e-4)


def test_mllama_plays_with_a_picture_in_its_prompt_and_refuses_one_in_an_observation(tmp_path):
    checkpoint = BUILDERS["mllama"](tmp_path, stop_ids=MANY_STOP_IDS)
    engine = plain_engine(checkpoint)
    family = engine.backbone.family

    def with_text_observations(family):
        prompt = prompt_of(family, 3, "What is this?")
        return [ScriptedEpisode(family, prompt, seed, script) for seed, script in enumerate(TEXT_SCRIPTS)]

    assert_plays_as_naively(engine, with_text_observations)
    prompt, transcript, steps = history_of(family, [3, "What is this?"], TEXT_SCRIPTS[0])
    expected = logits_by_the_processor(checkpoint, family, steps)
    torch.testing.assert_close(trained_logits(engine.backbone, prompt, transcript), expected, rtol=0, atol=1e-4)

    for question, script in PICTURE_HISTORIES:
        prompt, transcript, _ = history_of(family, question, script)
        with pytest.raises(UserError, match="cross-attention would show that image to the turns before it"):
            trained_logits(engine.backbone, prompt, transcript)
        with pytest.raises(UserError, match="cross-attention"):
            engine.play([ScriptedEpisode(family, prompt, 0, script)], SETTINGS)
