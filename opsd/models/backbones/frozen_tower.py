"""Frozen vision towers, which cache their outputs and which a student and its teachers can share."""

import hashlib
import json
import logging
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from opsd.config import Config
from opsd.errors import UserError
from opsd.models.families.packed import PackedFamily
from opsd.models.host_cache import HostCache
from opsd.models.loading.pretrained import PretrainedModel
from opsd.models.loading.weights import same_weights
from opsd.types import EncodedImage

log = logging.getLogger(__name__)

_CHECKSUM = re.compile(rb'(?<="crc32":")[0-9a-f]{8}')  # in an entry's header


class FrozenTower:
    """Not an `nn.Module`, so that ZeRO-3 cannot partition it: ranks miss the cache, and run it, at different times.

    Outputs stay on the device until `release`, whatever the capacity, so an image is encoded once a step. They then
    move to a least-recently-used store in host memory.
    """

    def __init__(self, tower: nn.Module, capacity_bytes: int, folder: Path | None = None) -> None:
        """`folder` keeps outputs for other ranks and runs. It must be this tower's alone."""
        self._folder = folder
        self.module = tower
        self.store = HostCache(capacity_bytes)
        self._in_use: dict[bytes, Tensor] = {}
        self._has_warned = False

    @torch.no_grad()
    def __call__(self, image: EncodedImage) -> Tensor:
        if image.digest not in self._in_use:
            weight = next(self.module.parameters())
            stored = self.store.get(image.digest)
            features = self._read_or_compute(image, weight) if stored is None else stored[0].to(weight.device)
            self._in_use[image.digest] = features
        return self._in_use[image.digest]

    def _read_or_compute(self, image: EncodedImage, like: Tensor) -> Tensor:
        path = self._folder and self._folder / f"{image.digest.hex()}.safetensors"
        if path and (stored := self._read(path, image)) is not None:
            return stored.to(like.device)
        # One image a call: the output then cannot depend on which others were cached.
        features: Tensor = self.module(image.tiles.to(like.device, like.dtype), images=[image])
        if path:
            _write(path, _sealed(save({"features": features.contiguous()}, {"crc32": "0" * 8}), image))
        return features

    def _read(self, path: Path, image: EncodedImage) -> Tensor | None:
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        if _CHECKSUM.search(entry) and entry == _sealed(entry, image):
            return load(entry)["features"]
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                f"train.vision_cache_dir: {path} is damaged. It is computed again, as is any other such entry.",
                extra={"any_rank": True},
            )
        return None

    def release(self) -> None:
        self.store.keep({digest: (features,) for digest, features in self._in_use.items()})
        self._in_use.clear()


class FrozenTowers:
    """Gives each model of a run its frozen tower. Those that compute the same get one object."""

    def __init__(self, model: Any, student: PretrainedModel, config: Config) -> None:
        self._config, self._shared = config, list[tuple[dict[str, Any], FrozenTower]]()
        self._following: dict[nn.Module, FrozenTower] = {}
        ours = _packed_tower(model, student)
        self._trains = ours is not None and any(weight.requires_grad for weight in ours.parameters())
        self.student = None if self._trains else self.of(model, student)

    def of(self, model: Any, pretrained: PretrainedModel, follows_student: bool = False) -> FrozenTower | None:
        if (module := _packed_tower(model, pretrained)) is None:
            return None
        if follows_student and self._trains:  # its outputs last for one step
            return self._following.setdefault(model, FrozenTower(module, 0))
        for settings, tower in self._shared:
            if settings == _settings(module, pretrained) and same_weights(tower.module, module):
                return tower
        tower = FrozenTower(
            module, self._config.train.vision_cache_mb * 2**20, _folder(module, pretrained, self._config)
        )
        self._shared.append((_settings(module, pretrained), tower))
        return tower


def _folder(tower: nn.Module, pretrained: PretrainedModel, config: Config) -> Path | None:
    if not config.train.vision_cache_dir:
        return None
    weight = next(tower.parameters())
    identity = _tower_digest(tower), _settings(tower, pretrained), weight.dtype, weight.device.type
    name = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()[:32]
    return Path(config.train.vision_cache_dir).expanduser() / name


def _tower_digest(tower: nn.Module) -> str:
    """Hash every byte of a tower's weights and stored buffers, since any of them changes its outputs."""
    digest = hashlib.sha256()
    for tensor in tower.state_dict().values():
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _packed_tower(model: Any, pretrained: PretrainedModel) -> nn.Module | None:
    """On the plain path, the model's own forward runs its tower."""
    return pretrained.family.parts(model).tower if pretrained.family.capabilities.runs_parts else None


def _settings(tower: Any, pretrained: PretrainedModel) -> dict[str, Any]:
    """Return all that decides a tower's outputs, apart from its weights."""
    assert isinstance(pretrained.family, PackedFamily)
    settings = pretrained.family.tower_settings
    scales = [module.scaling["default"] for module in tower.modules() if hasattr(module, "lora_A")]
    return settings | {"adapter_scales": scales} if scales else settings


def _sealed(entry: bytes, image: EncodedImage) -> bytes:
    """`entry` with its checksum filled in. That covers the image's digest too, so a misnamed file fails."""
    checksum = zlib.crc32(_CHECKSUM.sub(b"", entry, count=1), zlib.crc32(image.digest))
    return _CHECKSUM.sub(b"%08x" % checksum, entry, count=1)


def _write(path: Path, entry: bytes) -> None:
    partial = path.with_suffix(f".{uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(entry)
        partial.rename(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise UserError(f"train.vision_cache_dir: cannot write to {path.parent}: {error.strerror}.") from None
