"""Imported once by the fork server, so that each rank starts in a moment."""

import gc
import importlib.util
import os

MODULES = (
    "deepspeed.runtime.zero.muon.muon_optimizer",  # every engine imports it, and it imports torch's compiler
    "opsd.api",
    "opsd.cli",
    "opsd.commands.check",
    "opsd.commands.evaluate",
    "opsd.commands.export",
    "opsd.commands.plan",
    "opsd.commands.probe",
    "opsd.commands.train",
    "opsd.data.readers.arrow",
    "opsd.distributed.ddp",
    "opsd.distributed.zero",
    "peft",
    "pytest",
    "tests.support.ranks",
    "trl.models.utils",
    # The libraries import these only once a run needs them.
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "peft.utils.transformers_weight_conversion",
    "transformers.models.llama.modeling_llama",
    "transformers.models.llava_onevision.image_processing_llava_onevision",
    "transformers.models.llava_onevision.processing_llava_onevision",
    "transformers.models.llava_onevision.video_processing_llava_onevision",
    "transformers.models.qwen2.modeling_qwen2",
    "transformers.models.qwen2_vl.image_processing_qwen2_vl",
    "transformers.models.qwen3_vl.processing_qwen3_vl",
    "transformers.models.qwen3_vl.video_processing_qwen3_vl",
    "transformers.models.siglip.modeling_siglip",
)
# A GPU host need not have these.
OPTIONAL_MODULES = ("av", "bitsandbytes", "wandb")


def _load_libraries():
    for name in MODULES:
        importlib.import_module(name)
    for name in OPTIONAL_MODULES:
        if importlib.util.find_spec(name):
            importlib.import_module(name)

    # On first use, DeepSpeed probes its compilers, transformers builds its table of renamed weights, and Pillow imports
    # its decoders.
    assert importlib.import_module("deepspeed.ops").__compatible_ops__
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llava_onevision")
    importlib.import_module("PIL.Image").preinit()


os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
gc.disable()
try:
    _load_libraries()
finally:
    gc.freeze()  # a rank's first collection would otherwise walk, and copy, all that was imported
    gc.enable()
