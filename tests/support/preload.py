"""Imported once by the fork server, so that each rank starts in a moment."""

import importlib
import os

os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
for name in (
    "opsd.trainer",
    "opsd.runtime.ddp",
    "opsd.runtime.zero",
    "peft",
    "pytest",
    "tests.support.ranks",
    "transformers.models.llava_onevision.image_processing_llava_onevision",
    "transformers.models.qwen2.modeling_qwen2",
    "trl.models.utils",
    "wandb",
):
    importlib.import_module(name)

# DeepSpeed probes its compilers on first use, which takes seconds.
assert importlib.import_module("deepspeed.ops").__compatible_ops__
