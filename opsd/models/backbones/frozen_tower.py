"""Frozen vision towers, which cache their outputs, and which a student and its teachers can share."""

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

_CHECKSUM = re.compile(rb'(?<="crc32":")[0-9a-f]{8}')  # in the safetensors header of a cache file


class FrozenTower:
    """A vision tower that does not train, with its outputs cached on the device, the host and optionally disk.

    Outputs stay on the device until `release`, whatever the capacity, so an image is encoded at most once in a step.
    They then move to a least-recently-used cache in host memory.

    This is not an `nn.Module`, so that ZeRO-3 cannot shard it: ranks miss the cache, and run it, at different times.
    """

    def __init__(self, tower: nn.Module, capacity_bytes: int, folder: Path | None = None) -> None:
        """Wrap `tower`, with a host cache of `capacity_bytes`.

        `folder` is a disk cache that other ranks and runs share. No other tower may use it.
        """
        self._folder = folder
        self.module = tower
        self.store = HostCache(capacity_bytes)
        self._on_device: dict[bytes, Tensor] = {}  # by the image's digest
        self._has_warned = False

    @torch.no_grad()
    def __call__(self, image: EncodedImage) -> Tensor:
        """Return the tower's features for one image, [tiles, patches, width], from a cache if possible."""
        if image.digest not in self._on_device:
            weight = next(self.module.parameters())
            host_entry = self.store.get(image.digest)
            if host_entry is None:
                features = self._load_or_compute(image, weight.device, weight.dtype)
            else:
                features = host_entry[0].to(weight.device)
            self._on_device[image.digest] = features
        return self._on_device[image.digest]

    def _load_or_compute(self, image: EncodedImage, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Return an image's features, [tiles, patches, width], from the disk cache, or else compute and save them."""
        path = None
        if self._folder is not None:
            path = self._folder / f"{image.digest.hex()}.safetensors"
            saved_features = self._read_cache_file(path, image)
            if saved_features is not None:
                return saved_features.to(device)

        # Images are encoded one at a time, so that the output cannot depend on which others were cached.
        features: Tensor = self.module(image.tiles.to(device, dtype), images=[image])
        if path is not None:
            content = save({"features": features.contiguous()}, {"crc32": "0" * 8})
            _write_atomically(path, _with_checksum(content, image))
        return features

    def _read_cache_file(self, path: Path, image: EncodedImage) -> Tensor | None:
        """Read an image's features from a cache file, or return `None` if it is missing or fails its checksum.

        The first damaged file causes a warning.
        """
        try:
            content = path.read_bytes()
        except OSError:
            return None
        if _CHECKSUM.search(content) and content == _with_checksum(content, image):
            return load(content)["features"]
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                f"train.vision_cache_dir: {path} is damaged. It is computed again, as is any other such entry.",
                extra={"any_rank": True},
            )
        return None

    def release(self) -> None:
        """Move all features that are on the device to the host cache, which keeps as many as fit."""
        self.store.put({digest: (features,) for digest, features in self._on_device.items()})
        self._on_device.clear()


class FrozenTowers:
    """The frozen vision towers of a run's models. Models whose towers compute the same function share one.

    Attributes:
        student: The student's frozen tower, or `None` if its tower trains or is not run separately.
    """

    def __init__(self, model: Any, student: PretrainedModel, config: Config) -> None:
        self._config = config
        self._shared: list[tuple[dict[str, Any], FrozenTower]] = []  # each with the settings of its tower
        self._uncached_by_model: dict[nn.Module, FrozenTower] = {}
        tower = _separate_tower(model, student)
        self._student_tower_trains = tower is not None and any(weight.requires_grad for weight in tower.parameters())
        self.student = None if self._student_tower_trains else self.of(model, student)

    def of(self, model: Any, pretrained: PretrainedModel, follows_student: bool = False) -> FrozenTower | None:
        """Return the frozen tower for a model, reusing an existing one if its settings and weights are equal.

        Args:
            model: The loaded transformers model.
            pretrained: The description that it was loaded from.
            follows_student: Whether its weights are updated from the student's, as those of an EMA teacher are.

        Returns:
            The tower, or `None` for a text model or one on the plain path.
        """
        module = _separate_tower(model, pretrained)
        if module is None:
            return None
        if follows_student and self._student_tower_trains:  # its weights change, so outputs are valid for one step only
            return self._uncached_by_model.setdefault(model, FrozenTower(module, capacity_bytes=0))

        settings = _tower_settings(module, pretrained)
        for shared_settings, tower in self._shared:
            if shared_settings == settings and same_weights(tower.module, module):
                return tower

        capacity_bytes = self._config.train.vision_cache_mb * 2**20
        tower = FrozenTower(module, capacity_bytes, _cache_folder(module, pretrained, self._config))
        self._shared.append((settings, tower))
        return tower


def _cache_folder(tower: nn.Module, pretrained: PretrainedModel, config: Config) -> Path | None:
    """Return a vision tower's own folder under `train.vision_cache_dir`, or `None` if that setting is unset.

    Its name is a hash of everything that affects the outputs: the weights, settings, dtype and type of device.
    """
    if not config.train.vision_cache_dir:
        return None
    weight = next(tower.parameters())
    identity = (_tower_digest(tower), _tower_settings(tower, pretrained), weight.dtype, weight.device.type)
    identity_json = json.dumps(identity, sort_keys=True, default=str)
    name = hashlib.sha256(identity_json.encode()).hexdigest()[:32]
    return Path(config.train.vision_cache_dir).expanduser() / name


def _tower_digest(tower: nn.Module) -> str:
    """Hash every byte of a vision tower's weights and persistent buffers, since any of them affects its outputs."""
    digest = hashlib.sha256()
    for tensor in tower.state_dict().values():
        raw_bytes = tensor.cpu().contiguous().flatten().view(torch.uint8)
        digest.update(raw_bytes.numpy().data)
    return digest.hexdigest()


def _separate_tower(model: Any, pretrained: PretrainedModel) -> nn.Module | None:
    """Return a model's vision tower if opsd calls it directly, or `None` for a text model or one on the plain path."""
    family = pretrained.family
    return family.parts(model).tower if family.capabilities.runs_parts else None


def _tower_settings(tower: Any, pretrained: PretrainedModel) -> dict[str, Any]:
    """Return everything besides the weights that determines a vision tower's outputs: its config and LoRA scales."""
    assert isinstance(pretrained.family, PackedFamily)
    settings = pretrained.family.tower_settings
    lora_scales = [module.scaling["default"] for module in tower.modules() if hasattr(module, "lora_A")]
    if lora_scales:
        return settings | {"adapter_scales": lora_scales}
    return settings


def _with_checksum(content: bytes, image: EncodedImage) -> bytes:
    """Return the content of a cache file with the correct CRC-32 written into its header.

    The checksum covers the rest of the file and the image's digest, so a file under the wrong name fails too.
    """
    without_checksum = _CHECKSUM.sub(b"", content, count=1)
    checksum = zlib.crc32(without_checksum, zlib.crc32(image.digest))
    return _CHECKSUM.sub(b"%08x" % checksum, content, count=1)


def _write_atomically(path: Path, content: bytes) -> None:
    """Write a cache file under a temporary name and rename it, so that no other process sees it incomplete."""
    temporary_path = path.with_suffix(f".{uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.write_bytes(content)
        temporary_path.rename(path)
    except OSError as error:
        with suppress(OSError):
            temporary_path.unlink()
        raise UserError(f"train.vision_cache_dir: cannot write to {path.parent}: {error.strerror}.") from None
