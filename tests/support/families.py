"""A tiny student and teacher of each model family. A test that asks for `family` runs on them all."""

from functools import partial
from types import SimpleNamespace

import pytest

from opsd.models.families import FAMILIES
from tests.support import checkpoints
from tests.support.checkpoints import MANY_STOP_IDS
from tests.support.files import write_rows_for

# By model_type: how to build one, and what its tower's weights are called.
BUILDERS = {
    "llava_onevision": (checkpoints.llava_onevision, ("vision_tower",)),
    "qwen2_vl": (checkpoints.qwen_vl, ("visual.patch_embed", "visual.blocks")),
    "qwen2_5_vl": (partial(checkpoints.qwen_vl, architecture="Qwen2_5_VL"), ("visual.patch_embed", "visual.blocks")),
    "internvl": (checkpoints.internvl, ("vision_tower",)),
    "idefics3": (checkpoints.smolvlm, ("vision_model",)),
    "llama": (checkpoints.text_model, ()),
}


@pytest.fixture(scope="module", params=BUILDERS)
def family(request, tmp_path_factory):
    (build, tower), folder = BUILDERS[request.param], tmp_path_factory.mktemp(request.param)
    takes = FAMILIES[request.param].takes
    student, teacher = build(folder / "student", stop_ids=MANY_STOP_IDS), build(folder / "teacher", seed=1)
    return SimpleNamespace(
        name=request.param,
        student=student,
        teacher=teacher,
        rows=write_rows_for(takes, folder),
        tower=tower,
        takes=takes,
    )
