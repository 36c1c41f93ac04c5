"""The models and rows that the trainers are timed on. Every row has a new image, so no cache across steps can help."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from scripts.benchmarks.measuring import DEVICE
from scripts.benchmarks.rows import write_charts
from tests.support import checkpoints

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
USERS_JSD = "examples.jsd:jsd"
_LLAVA_GEOMETRY = {"tile": 384, "patch": 14, "spread": 0.02, "context": 32768}


@dataclass(frozen=True)
class Workload:
    student: str
    teacher: str
    prompts: int = 1
    samples: int = 8
    new_tokens: int = 32
    stops_early: bool = False
    dtype: str = "float32"
    zero_stage: int | None = None
    backbone: str = "auto"
    rows: Callable[[Path, int], str] = write_charts
    processor: dict[str, Any] = field(default_factory=dict)
    trl_steps: int = 1  # that TRL takes for the same samples, where they would not fit its cache at once
    trl_micro_batches: int = 1

    @property
    def least_tokens(self) -> int:
        return 0 if self.stops_early else self.new_tokens

    def write_rows(self, folder: Path, steps: int) -> str:
        return self.rows(folder, steps * self.prompts)

    def settings(self, folder: Path, rows: str) -> dict[str, Any]:
        """opsd's defaults apply to the rest."""
        return {
            "output_dir": str(folder),
            "student.model": self.student,
            "student.dtype": self.dtype,
            "student.processor": self.processor,
            "teacher.model": "self" if self.teacher == self.student else self.teacher,
            "data.train": rows,
            "rollout.samples_per_prompt": self.samples,
            "rollout.min_new_tokens": self.least_tokens,
            "rollout.max_new_tokens": self.new_tokens,
            **({} if self.zero_stage is None else {"train.zero_stage": self.zero_stage}),
            "train.backbone": self.backbone,
            "train.prompts_per_step": self.prompts,
            "train.epochs": 1,
            "train.save_every": 0,
            "logging.wandb": "disabled",
        }


def narrow_text_pair(folder: Path) -> tuple[str, str]:
    """Seven stop ids in 2,048 spread the lengths about a mean of 290."""
    return _qwen3_pair(folder, hidden=128, layers=4, heads=4, key_heads=2, dim=64, mlp=384, head=2048, stops=7)


def qwen3_pair(folder: Path, layers: int | None, shrink: int = 1) -> tuple[str, str]:
    """Qwen3-1.7B twice, with random weights. One id in 1,200 is a stop id. `shrink` divides every width."""
    widths = {"hidden": 2048 // shrink, "dim": 128 // shrink, "mlp": 6144 // shrink, "head": 151936 // shrink}
    with DEVICE:
        return _qwen3_pair(
            folder, layers=layers or 28, heads=16, key_heads=8, stops=128 // shrink, tie_word_embeddings=True, **widths
        )


def _qwen3_pair(
    folder: Path, *, heads: int, key_heads: int, dim: int, mlp: int, head: int, stops: int, **shapes: Any
) -> tuple[str, str]:
    shapes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": dim, "vocab_size": head}
    shapes |= {"intermediate_size": mlp, "initializer_range": 0.02, "max_position_embeddings": 32768}
    shapes |= {"words": head - checkpoints.EOS - 1, "stop_ids": range(checkpoints.EOS, checkpoints.EOS + stops)}
    build = partial(checkpoints.text_model, model_type="qwen3", **shapes)
    return build(folder / "student", seed=0), build(folder / "teacher", seed=1)


def narrow_pair(folder: Path) -> tuple[str, str]:
    shapes = {"layers": 4, "mlp": 5, "tower_hidden": 128, "tower_layers": 4, **_with_head(32000), **_LLAVA_GEOMETRY}
    student = checkpoints.llava_onevision(folder / "student", seed=0, hidden=128, **shapes)
    return student, checkpoints.llava_onevision(folder / "teacher", seed=1, hidden=256, **shapes)


def narrow_qwen_pair(folder: Path, model_type: str) -> tuple[str, str]:
    """As `narrow_pair`, with the published patch of 16 pixels and no bound that the image reaches."""
    shapes = {"layers": 4, "mlp": 5, "tower_hidden": 128, "tower_layers": 4, "patch": 16, "most_tokens": 16384}
    words = 32000 - 256 - len(checkpoints.QWEN_TOKENS)
    build = partial(checkpoints.qwen3_vl, model_type=model_type, head=32000, words=words, spread=0.02, **shapes)
    return build(folder / "student", seed=0, hidden=128), build(folder / "teacher", seed=1, hidden=256)


def full_size_pair(folder: Path, layers: int | None, shrink: int = 1) -> tuple[str, str]:
    """LLaVA-OneVision 0.5B and 7B with random weights. Both have the student's head, since TRL needs one width.

    `shrink` divides every width.
    """
    vision = {"intermediate_size": 4304 // shrink, "num_attention_heads": 16}
    shapes = {"tower_hidden": 1152 // shrink, "tower_layers": layers or 26, "vision_changes": vision}
    shapes |= {"dtype": torch.bfloat16} | _with_head(152000 // shrink) | _LLAVA_GEOMETRY

    def build(name: str, seed: int, hidden: int, mlp: int, depth: int, heads: int, key_heads: int) -> str:
        text = {"intermediate_size": mlp // shrink, "num_attention_heads": heads, "num_key_value_heads": key_heads}
        with DEVICE:  # a CPU takes minutes to draw 7 billion numbers
            return checkpoints.llava_onevision(
                folder / name,
                seed=seed,
                hidden=hidden // shrink,
                layers=depth,
                tied=name == "student",
                text_changes=text,
                **shapes,
            )

    return build("student", 0, 896, 4864, layers or 24, 14, 2), build("teacher", 1, 3584, 18944, layers or 28, 28, 4)


def _with_head(width: int) -> dict[str, Any]:
    return {"head": width, "tokenizer": checkpoints.byte_tokenizer(words=width - 256 - len(checkpoints.SPECIAL_TOKENS))}
