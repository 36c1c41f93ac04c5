"""Opening a pretrained model from a folder or the hub, and loading its weights.

Start at `pretrained.py`. The modules, in reading order:

- `location.py` and `hub.py` find a model's files and pin a hub model to one commit.
- `pretrained.py` defines `PretrainedModel`: a config and a processor, with weights that load on demand.
- `processor.py` loads and validates the tokenizer or multimodal processor.
- `overlays.py` has the protocols for adapters and checkpoints that are applied on top of a base model.
- `weight_files.py` reads weights one at a time, and `weights.py` loads them into a `WeightStore`.
- `quantizing.py` quantizes layers to 4 or 8 bits while they load, and `trained_format.py` records that format.
- `quantized_checkpoints.py` and `bitsandbytes_files.py` handle files that were saved quantized.
- `kernel_choice.py` keeps transformers from choosing or downloading kernels by itself.
"""
