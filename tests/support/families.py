"""A tiny student and teacher of each model family. A test that asks for `family` runs on them all."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from opsd.config.methods import RolloutSettings
from opsd.models.families import FAMILIES
from opsd.models.families.generic import GenericVision
from tests.support import checkpoints
from tests.support.checkpoints import MANY_STOP_IDS
from tests.support.files import read_rows, write_rows_for
from tests.support.oracle import completion_logits, load_plain, row_inputs
from tests.support.parts import make_groups, make_models, sampled_ids

# By model_type: how to build one, and what its tower's weights are called.
BUILDERS = {
    "llava_onevision": (checkpoints.llava_onevision, ("vision_tower",)),
    "qwen2_vl": (checkpoints.qwen_vl, ("visual.patch_embed", "visual.blocks")),
    "qwen2_5_vl": (partial(checkpoints.qwen_vl, architecture="Qwen2_5_VL"), ("visual.patch_embed", "visual.blocks")),
    "internvl": (checkpoints.internvl, ("vision_tower",)),
    "idefics3": (checkpoints.smolvlm, ("vision_model",)),
    "llama": (checkpoints.text_model, ()),
    **{
        name: (
            partial(checkpoints.qwen3_vl, model_type=name),
            ("visual.patch_embed", "visual.pos_embed", "visual.blocks"),
        )
        for name in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    },
    "qwen3_5_text": (partial(checkpoints.text_model, model_type="qwen3_5_text", layers=3), ()),
    "qwen3_moe": (partial(checkpoints.text_model, model_type="qwen3_moe"), ()),
    "gemma3": (checkpoints.gemma3, ("vision_tower",)),  # on the plain path
}


# One for each kind of layer and path that the other tests' LLaVA-OneVision does not have.
UNLIKE_LLAVA = ("qwen3_vl_moe", "qwen3_5", "gemma3")


@pytest.fixture(scope="module", params=BUILDERS)
def family(request, tmp_path_factory):
    (build, tower), folder = BUILDERS[request.param], tmp_path_factory.mktemp(request.param)
    modalities = FAMILIES.get(request.param, GenericVision).modalities
    student, teacher = (
        build(folder / "student", stop_ids=MANY_STOP_IDS),
        build(folder / "teacher", seed=1, stop_ids=MANY_STOP_IDS),
    )
    return SimpleNamespace(
        name=request.param,
        build=build,
        student=student,
        teacher=teacher,
        rows=write_rows_for(modalities, folder),
        tower=tower,
        modalities=modalities,
    )


def assert_greedy_samples_follow_lone_forwards(checkpoint, rows):
    models, plain = make_models(checkpoint), load_plain(checkpoint)
    groups, vocabulary = make_groups(models, rows), models.vocabulary
    settings = RolloutSettings(max_new_tokens=6, temperature=0, samples_per_prompt=2)
    samples = sampled_ids(models.rollout_engine, [group.student for group in groups], [[0, 1]] * len(groups), settings)
    for row, group, (completion, _) in zip(read_rows(rows), groups, samples, strict=True):
        inputs = row_inputs(models.student.network.family.processor, row, Path(rows).parent)
        assert torch.equal(group.student.ids, inputs["input_ids"][0])
        logits = completion_logits(plain, inputs, completion)[:, : vocabulary.width]
        logits[:, [token for token in vocabulary.placeholder_ids if token < vocabulary.width]] = -torch.inf
        assert tuple(logits.argmax(-1).tolist()) == completion
