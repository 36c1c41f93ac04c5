"""Narrow random checkpoints with published models' own files and weight names, as transformers 4 wrote them."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText, Qwen2Tokenizer

from tests.support.files import REPOSITORY, SHARED_DATA, edited_json, edited_weights

BUILDER = SHARED_DATA.parent / "checkpoints/build.py"
ASSEMBLED = yaml.safe_load((REPOSITORY / "tests/fixtures/assembled.yaml").read_text())


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """`published("Qwen3-1.7B")` is that model's folder. Tests share it, so copy it before a change."""
    if not BUILDER.is_file():
        pytest.skip("needs published models' files that are kept elsewhere")
    build, root = runpy.run_path(str(BUILDER))["build"], tmp_path_factory.mktemp("published")

    def folder_of(name):
        if not (root / name).exists():
            (_build_qwen3 if name.startswith(("Qwen3-VL", "Qwen3.5")) else build)(name, root / name)
        return str(root / name)

    return folder_of


def without_weights(name, root):
    """A model's folder at its full size, with all but its weights."""
    if not BUILDER.is_file():
        pytest.skip("needs published models' files that are kept elsewhere")
    assembled = ASSEMBLED.get(name, {})
    (folder := root / name).mkdir(parents=True, exist_ok=True)
    for source in (assembled.get("sibling", name), "qwen-vocabulary"):
        for file in (BUILDER.parent / source).iterdir():
            shutil.copyfile(file, folder / file.name)
    with edited_json(folder / "config.json") as config:
        config.update(assembled.get("config", {}))
        for part in ("text_config", "vision_config"):
            config.get(part, {}).update(assembled.get(part, {}))
    if name.startswith("Qwen3.5"):
        _fill_vocabulary(folder, config["text_config"])
    return str(folder)


def _fill_vocabulary(folder, text):
    """Qwen3.5 gets Qwen2's vocabulary, filled up to the length of its own."""
    with edited_json(folder / "vocab.json") as vocabulary:
        vocabulary.update({f"w{number}!": number for number in range(len(vocabulary), text["eos_token_id"])})
    Qwen2Tokenizer.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))


def _build_qwen3(name, folder):
    """A name that ends in -MoE gets experts."""
    folder.mkdir()
    for source in (name.removesuffix("-MoE"), "qwen-vocabulary"):
        for file in (BUILDER.parent / source).iterdir():
            shutil.copyfile(file, folder / file.name)
    with edited_json(folder / "config.json") as config:
        text, vision = config["text_config"], config["vision_config"]
        text.update(hidden_size=16, intermediate_size=32, num_hidden_layers=4, initializer_range=0.15)
        text.update(num_attention_heads=2, num_key_value_heads=1)
        vision.update(depth=4, hidden_size=16, intermediate_size=32, num_heads=1, out_hidden_size=16)
        if "layer_types" in text:
            text.update(layer_types=text["layer_types"][:4], linear_num_key_heads=1, linear_num_value_heads=1)
            _fill_vocabulary(folder, text)
        else:
            vision["deepstack_visual_indexes"] = [0, 1, 2]
        if name.endswith("-MoE"):
            config.update(model_type="qwen3_vl_moe", architectures=["Qwen3VLMoeForConditionalGeneration"])
            text.update(model_type="qwen3_vl_moe_text", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24)
            vision["model_type"] = "qwen3_vl_moe"
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    weights = {key: (each.mT if ".experts." in key else each).contiguous() for key, each in model.named_parameters()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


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
