"""The parts of an identity that come from a model: its weights, its chat template and its other files."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from opsd.file_digests import FileDigests, digest_bytes
from opsd.identity.parts import Kind, Part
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


def template_part(model: PretrainedModel) -> Part:
    """Describe a model's chat template."""
    change = f"{model.role}.model has another chat template than the run began with"
    key = f"{model.role}.chat_template"
    return Part(key, model.template_fingerprint, Kind.CONTENT, change, decides_scores=model.role == STUDENT)


def sampled_weights_part(setting: str, fingerprint: str) -> Part:
    """Describe a loaded model by a sample of its weights, which is all that checkpoints before 0.3.0 know of it."""
    return Part(setting, fingerprint, Kind.WEIGHTS, f"{setting} has other weights than the run began with")


def holders_part(setting: str, holders: Sequence[Holder]) -> Part:
    """Describe the adapters and checkpoints that lie over a whole model. Before 0.3.0, no run had any."""
    digest = " ".join(holder.digest for holder in holders) or _NO_HOLDERS
    change = f"{setting} has other weights than the run began with"
    return Part(f"{setting} holders", digest, Kind.WEIGHTS, change, unrecorded=_NO_HOLDERS)


def model_parts(model: PretrainedModel) -> list[Part]:
    """Describe a model by every byte of its weights, and by the files of its config, tokenizer and processor."""
    setting = f"{model.role}.model"
    with model.loading():
        weight_files = [Path(name) for name in weight_paths(model)]
        # transformers lays an adapter over the weights beside it.
        weight_files += weight_files[0].parent.glob("adapter_model.*")
        change = f"{setting} has other weights than the run began with"
        parts = [Part(f"{setting} weights", _weights_digest(weight_files), Kind.WEIGHTS, change)]
        parts.append(holders_part(setting, model.holders))
        for name in _SETTINGS_FILES:
            path = weight_files[0].parent / name
            if path.is_file():
                change = f"{setting} has another {name} than the run began with"
                parts.append(Part(f"{setting} {name}", digest_bytes(path), Kind.CONTENT, change, model.role == STUDENT))
    return parts


def _weights_digest(files: list[Path]) -> str:
    """Add up the files' digests, so that the same tensors give the same digest however they are divided into files."""
    scope = f"weights in {files[0].parent}"
    with FileDigests(scope, _sum_of_tensor_digests) as digests, ThreadPoolExecutor(_HASHING_THREADS) as pool:
        total = sum(int(digest, 16) for digest in pool.map(digests.of, files))
    return f"{total:x}"


def _sum_of_tensor_digests(path: Path) -> str:
    """Hash each tensor of a safetensors file with its name, a block at a time, so that none is ever in memory."""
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
