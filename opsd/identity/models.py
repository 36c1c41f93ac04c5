"""The parts of a run's identity that come from a model: its weights, its chat template and its other files."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from opsd.file_digests import FileDigests, digest_bytes
from opsd.identity.parts import InputKind, InputPart
from opsd.models import Holder, PretrainedModel, weight_paths
from opsd.plugins import STUDENT

_SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "adapter_config.json",
)
_NO_HOLDERS = "none"
_BLOCK_BYTES = 2**22
_HASHING_THREADS = 8


def template_part(model: PretrainedModel) -> InputPart:
    """Return the part of a run's identity for a model's chat template."""
    change = f"{model.role}.model has another chat template than the run began with"
    key = f"{model.role}.chat_template"
    return InputPart(key, model.template_fingerprint, InputKind.CONTENT, change, decides_scores=model.role == STUDENT)


def sampled_weights_part(setting: str, fingerprint: str) -> InputPart:
    """Return the part of a run's identity for the `fingerprint` of a sample of a loaded model's weights.

    Checkpoints before version 0.3.0 recorded nothing else about the weights.
    """
    return InputPart(setting, fingerprint, InputKind.WEIGHTS, f"{setting} has other weights than the run began with")


def holders_part(setting: str, holders: Sequence[Holder]) -> InputPart:
    """Return the part of a run's identity for the adapters and checkpoints that apply on top of a whole model.

    No run before version 0.3.0 had any, so a run that has not recorded this part had none.
    """
    digest = " ".join(holder.digest for holder in holders) or _NO_HOLDERS
    change = f"{setting} has other weights than the run began with"
    return InputPart(f"{setting} holders", digest, InputKind.WEIGHTS, change, unrecorded=_NO_HOLDERS)


def model_parts(model: PretrainedModel) -> list[InputPart]:
    """Return the parts of a run's identity for a model's weights, and its config, tokenizer and processor files."""
    setting = f"{model.role}.model"
    with model.loading_errors():
        weight_files = [Path(name) for name in weight_paths(model)]
        folder = weight_files[0].parent
        # transformers applies an adapter that is in the same folder as the weights.
        weight_files += folder.glob("adapter_model.*")
        change = f"{setting} has other weights than the run began with"
        parts = [InputPart(f"{setting} weights", _weights_digest(weight_files), InputKind.WEIGHTS, change)]
        parts.append(holders_part(setting, model.holders))

        decides_scores = model.role == STUDENT
        for name in _SETTINGS_FILES:
            path = folder / name
            if path.is_file():
                change = f"{setting} has another {name} than the run began with"
                parts.append(
                    InputPart(f"{setting} {name}", digest_bytes(path), InputKind.CONTENT, change, decides_scores)
                )
    return parts


def _weights_digest(files: list[Path]) -> str:
    """Return a digest of the tensors in a model's weight files, using the cache of file digests.

    It is a sum over tensors, so it does not depend on how they are divided into files.
    """
    scope = f"weights in {files[0].parent}"
    with FileDigests(scope, _sum_of_tensor_digests) as digests, ThreadPoolExecutor(_HASHING_THREADS) as pool:
        total = sum(int(digest, 16) for digest in pool.map(digests.of, files))
    return f"{total:x}"


def _sum_of_tensor_digests(path: Path) -> str:
    """Return, in hex, the sum of the SHA-256 digests of a safetensors file's tensors, with their names and layouts.

    It reads a block at a time, so no whole tensor is ever in memory. A file of another format is hashed as a whole.
    """
    if path.suffix != ".safetensors":
        return digest_bytes(path)
    total = 0
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        tensors = json.loads(file.read(header_bytes))
        tensors.pop("__metadata__", None)
        data_start = file.tell()
        for name, layout in sorted(tensors.items(), key=lambda item: item[1]["data_offsets"]):
            start, end = layout["data_offsets"]
            digest = hashlib.sha256(f"{name} {layout['dtype']} {layout['shape']}".encode())
            file.seek(data_start + start)
            for offset in range(start, end, _BLOCK_BYTES):
                digest.update(file.read(min(_BLOCK_BYTES, end - offset)))
            total += int(digest.hexdigest(), 16)
    return f"{total:x}"
