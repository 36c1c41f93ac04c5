"""Narrow random checkpoints with published models' own files and weight names, as transformers 4 wrote them."""

import json
import runpy
from pathlib import Path

import pytest

from tests.support.files import SHARED_DATA, edited_json, edited_weights

BUILDER = SHARED_DATA.parent / "checkpoints/build.py"


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """`published("Qwen3-1.7B")` is that model's folder. Tests share it, so copy it before a change."""
    if not BUILDER.is_file():
        pytest.skip("needs published models' files that are kept elsewhere")
    build, root = runpy.run_path(str(BUILDER))["build"], tmp_path_factory.mktemp("published")

    def folder_of(name):
        if not (root / name).exists():
            build(name, root / name)
        return str(root / name)

    return folder_of


def as_published(folder):
    """Rewrites a checkpoint from `checkpoints.llava_onevision` in transformers 4's form, with two chat templates."""
    folder = Path(folder)
    with edited_json(folder / "config.json") as config:
        del config["text_config"]["rope_parameters"], config["dtype"]
        config["text_config"]["rope_theta"], config["torch_dtype"] = 50.0, "float32"
    with edited_json(folder / "processor_config.json") as processor:
        for part, name in (("image", "preprocessor_config.json"), ("video", "video_preprocessor_config.json")):
            (folder / name).write_text(json.dumps(processor.pop(f"{part}_processor")))
    with edited_json(folder / "tokenizer_config.json") as tokenizer:
        tokenizer.update(tokenizer_class="PreTrainedTokenizerFast", chat_template="{{ messages[0]['content'] }}")
    template = folder / "chat_template.jinja"
    template.with_suffix(".json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    with edited_weights(folder) as weights:
        for name in [name for name in weights if name.startswith("vision_tower.") and "vision_model" not in name]:
            weights[name.replace("vision_tower.", "vision_tower.vision_model.")] = weights.pop(name)
    return str(folder)
