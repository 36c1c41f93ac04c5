"""Imported once by the fork server, so that each rank starts in a moment."""

import gc
import importlib.util
import os

os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
for name in (
    "deepspeed.runtime.zero.muon.muon_optimizer",  # every engine imports it, and it imports torch's compiler
    "opsd.commands.check",
    "opsd.data.readers.arrow",
    "opsd.commands.evaluate",
    "opsd.commands.export",
    "opsd.commands.plan",
    "opsd.commands.probe",
    "opsd.commands.train",
    "opsd.distributed.ddp",
    "opsd.distributed.zero",
    "peft",
    "pytest",
    "tests.support.ranks",
    "transformers.models.llava_onevision.image_processing_llava_onevision",
    "transformers.models.qwen2.modeling_qwen2",
    "trl.models.utils",
):
    importlib.import_module(name)
if importlib.util.find_spec("wandb"):  # a GPU host need not have it
    importlib.import_module("wandb")

# DeepSpeed probes its compilers on first use, which takes seconds.
assert importlib.import_module("deepspeed.ops").__compatible_ops__
# So does transformers' table of renamed weights.
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llava_onevision")
gc.freeze()  # a rank's first collection would otherwise walk, and copy, all that was imported
