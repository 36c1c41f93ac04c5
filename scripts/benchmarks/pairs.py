"""The students and teachers that the trainers are timed on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from scripts.benchmarks.measuring import DEVICE
from tests.support import checkpoints
from tests.support.forced_turns import qwen3_tokenizer

Paths = tuple[str, str]  # the student's and the teacher's

_LLAVA_GEOMETRY = {"tile": 384, "patch": 14, "spread": 0.02, "context": 32768}
_NARROW_HEAD = 2048
_NARROW_SHAPES = {"layers": 4, "mlp": 5, "tower_hidden": 128, "tower_layers": 4}


@dataclass(frozen=True)
class Pair:
    """A student and its teacher. Workloads with the same pair share its checkpoints."""

    name: str
    build: Callable[..., Paths]
    takes_layers: bool = False  # whether `build` can leave layers out

    def write(self, folder: Path, layers: int | None = None) -> Paths:
        if layers and self.takes_layers:
            return self.build(folder, layers=layers)
        return self.build(folder)


def _published(student: str, teacher: str, _: Path) -> Paths:
    return student, teacher


def _narrow_qwen3(folder: Path) -> Paths:
    """Write narrow Qwen3 models. Seven stop ids in 2,048 spread the lengths about a mean of 290."""
    return _qwen3(folder, hidden=128, layers=4, heads=4, key_heads=2, dim=64, mlp=384, head=_NARROW_HEAD, stops=7)


def _narrow_qwen3_with_tools(folder: Path) -> Paths:
    """Write the same models with Qwen3's chat template."""
    paths = _narrow_qwen3(folder)
    for path in paths:
        qwen3_tokenizer(_NARROW_HEAD).save_pretrained(path)
    return paths


def _full_qwen3(folder: Path, layers: int = 28, shrink: int = 1) -> Paths:
    """Write Qwen3-1.7B twice, with random weights. One id in 1,200 is a stop id. `shrink` divides every width."""
    widths = {"hidden": 2048 // shrink, "dim": 128 // shrink, "mlp": 6144 // shrink, "head": 151936 // shrink}
    with DEVICE:  # a CPU takes minutes to draw billions of numbers
        return _qwen3(
            folder,
            layers=layers,
            heads=16,
            key_heads=8,
            stops=128 // shrink,
            tie_word_embeddings=True,
            dtype=torch.bfloat16,
            **widths,
        )


def _qwen3(
    folder: Path, *, heads: int, key_heads: int, dim: int, mlp: int, head: int, stops: int, **settings: Any
) -> Paths:
    build = partial(
        checkpoints.text_model,
        model_type="qwen3",
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        head_dim=dim,
        vocab_size=head,
        intermediate_size=mlp,
        initializer_range=0.02,
        max_position_embeddings=32768,
        words=head - checkpoints.EOS - 1,
        stop_ids=range(checkpoints.EOS, checkpoints.EOS + stops),
        **settings,
    )
    return build(folder / "student", seed=0), build(folder / "teacher", seed=1)


def _narrow_llava(folder: Path) -> Paths:
    build = partial(checkpoints.llava_onevision, **_NARROW_SHAPES, **_llava_head(32000), **_LLAVA_GEOMETRY)
    return build(folder / "student", seed=0, hidden=128), build(folder / "teacher", seed=1, hidden=256)


def _narrow_qwen_vl(model_type: str, folder: Path) -> Paths:
    """Write models of `_narrow_llava`'s sizes, with the published patch and no bound that the image reaches."""
    build = partial(
        checkpoints.qwen3_vl,
        model_type=model_type,
        head=32000,
        words=32000 - 256 - len(checkpoints.QWEN_TOKENS),
        spread=0.02,
        patch=16,
        most_tokens=16384,
        **_NARROW_SHAPES,
    )
    return build(folder / "student", seed=0, hidden=128), build(folder / "teacher", seed=1, hidden=256)


def _full_llava(folder: Path, layers: int | None = None, shrink: int = 1) -> Paths:
    """Write LLaVA-OneVision 0.5B and 7B with random weights. `shrink` divides every width.

    Both have the student's head, since TRL needs one width.
    """
    build = partial(
        checkpoints.llava_onevision,
        tower_hidden=1152 // shrink,
        tower_layers=layers or 26,
        vision_changes={"intermediate_size": 4304 // shrink, "num_attention_heads": 16},
        dtype=torch.bfloat16,
        **_llava_head(152000 // shrink),
        **_LLAVA_GEOMETRY,
    )
    small = {"intermediate_size": 4864 // shrink, "num_attention_heads": 14, "num_key_value_heads": 2}
    large = {"intermediate_size": 18944 // shrink, "num_attention_heads": 28, "num_key_value_heads": 4}
    with DEVICE:
        student = build(
            folder / "student", seed=0, hidden=896 // shrink, layers=layers or 24, tied=True, text_changes=small
        )
        teacher = build(folder / "teacher", seed=1, hidden=3584 // shrink, layers=layers or 28, text_changes=large)
    return student, teacher


def _llava_head(width: int) -> dict[str, Any]:
    return {"head": width, "tokenizer": checkpoints.byte_tokenizer(words=width - 256 - len(checkpoints.SPECIAL_TOKENS))}


_SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SMALL_SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LARGER_SMOLLM = "HuggingFaceTB/SmolLM2-360M-Instruct"

SMOLVLM = Pair("smolvlm", partial(_published, _SMOLVLM, _SMOLVLM))
SMOLLM = Pair("smollm", partial(_published, _SMALL_SMOLLM, _LARGER_SMOLLM))
NARROW_QWEN3 = Pair("narrow-qwen3", _narrow_qwen3)
NARROW_QWEN3_WITH_TOOLS = Pair("narrow-qwen3-with-tools", _narrow_qwen3_with_tools)
NARROW_LLAVA = Pair("narrow-llava", _narrow_llava)
NARROW_QWEN3_VL = Pair("narrow-qwen3-vl", partial(_narrow_qwen_vl, "qwen3_vl"))
NARROW_QWEN3_5 = Pair("narrow-qwen3.5", partial(_narrow_qwen_vl, "qwen3_5"))
FULL_QWEN3 = Pair("full-qwen3", _full_qwen3, takes_layers=True)
FULL_LLAVA = Pair("full-llava", _full_llava, takes_layers=True)
MINIATURE_QWEN3 = Pair("miniature-qwen3", partial(_full_qwen3, layers=2, shrink=8), takes_layers=True)
MINIATURE_LLAVA = Pair("miniature-llava", partial(_full_llava, layers=1, shrink=8), takes_layers=True)
