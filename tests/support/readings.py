"""What a user of plain transformers gets from a model's folder. As a script, it runs under transformers 4."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from PIL import Image

TRANSFORMERS_4 = Path(__file__).parents[2] / "build/transformers4"


def read(folder, base=None, settings=None):
    """With a `base`, `folder` is an adapter that PEFT lays over it. `settings` go to the processor."""
    takes_images = any(Path(folder).glob("*processor_config.json"))
    processor = (hf.AutoProcessor if takes_images else hf.AutoTokenizer).from_pretrained(folder, **settings or {})
    tokenizer = getattr(processor, "tokenizer", processor)
    inputs = _inputs(processor, takes_images)
    loader = hf.AutoModelForImageTextToText if takes_images else hf.AutoModelForCausalLM
    model, report = loader.from_pretrained(
        base or folder, dtype=torch.float32, output_loading_info=True, use_kernels=False
    )
    unmatched = [*report["missing_keys"], *report["unexpected_keys"]]
    if base:
        from peft import PeftConfig, PeftModel

        model = PeftModel(model, PeftConfig.from_pretrained(folder))
        report = model.load_adapter(folder, "default")
        unmatched += [*report.missing_keys, *report.unexpected_keys]
    text = model.config.get_text_config()
    with torch.no_grad():
        logits = model.eval()(**inputs, logits_to_keep=2).logits[:, -2:].clone()  # not every model heeds that
    return {
        "rope": {name: getattr(text, name, None) for name in ("rope_theta", "rope_scaling", "rope_parameters")},
        "templates": (processor.chat_template, tokenizer.chat_template),
        "generation": json.loads(model.generation_config.to_json_string()),
        "unmatched": unmatched,
        "inputs": dict(inputs),
        "logits": logits,
    }


def _inputs(processor, takes_images):
    question = "Which bar is highest, café?"
    content = [{"type": "image"}, {"type": "text", "text": question}] if takes_images else question
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
    )
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(150, 200, 3), dtype=np.uint8))
    return processor(text=[prompt], return_tensors="pt", **{"images": [picture]} if takes_images else {})


def read_with_transformers_4(scratch, requests):
    """`requests` has the arguments of `read`, by name. One process serves them all, since it is slow to start."""
    import pytest

    if not TRANSFORMERS_4.is_dir():
        pytest.skip("needs transformers 4, which scripts/test.sh installs")
    command = [sys.executable, "-P", __file__, json.dumps(requests, default=str), scratch / "readings.pt"]
    environment = os.environ | {"PYTHONPATH": str(TRANSFORMERS_4), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr[-3000:]
    return torch.load(scratch / "readings.pt")


if __name__ == "__main__":
    assert hf.__version__.startswith("4.57.")
    torch.set_num_threads(1)
    torch.save({name: read(*arguments) for name, arguments in json.loads(sys.argv[1]).items()}, sys.argv[2])
