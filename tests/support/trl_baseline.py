"""TRL's DistillationTrainer on native single-image rows, for the parity test and the benchmark."""

import time
from pathlib import Path

import torch
from datasets import Dataset
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
from trl import DistillationConfig, DistillationTrainer

from tests.support.checkpoints import IMAGE, VIDEO
from tests.support.files import read_rows


class _StepTimer(TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_train_begin(self, *_, **__):
        self._last = time.perf_counter()

    def on_step_end(self, *_, **__):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        now = time.perf_counter()
        self.seconds.append(now - self._last)
        self._last = now


def train_with_trl(folder, student, teacher, rows_path, *, prompts_per_step, samples=1, generation=None, **arguments):
    """One pass over the rows in float32, with the tower frozen. Returns each step's log, with its `seconds`.

    TRL has no sample groups, so each row is repeated `samples` times in its batch.
    """
    rows = [
        {
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "image": Image.open(Path(rows_path).parent / row["images"][0]).convert("RGB"),
        }
        for row in read_rows(rows_path)
        for _ in range(samples)
    ]
    processor = AutoProcessor.from_pretrained(student, padding_side="left")
    model, teacher_model = (
        AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32) for path in (student, teacher)
    )
    model.model.vision_tower.requires_grad_(False)
    barred = [IMAGE, VIDEO, *range(len(processor.tokenizer), model.config.text_config.vocab_size)]
    settings = DistillationConfig(
        output_dir=str(folder),
        per_device_train_batch_size=prompts_per_step * samples,
        gradient_accumulation_steps=1,
        num_train_epochs=1,
        shuffle_dataset=False,
        generation_kwargs={"suppress_tokens": barred, **(generation or {})},
        gradient_checkpointing=False,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **arguments,
    )
    timer = _StepTimer()
    trainer = DistillationTrainer(
        model, teacher_model, settings, Dataset.from_list(rows), processing_class=processor, callbacks=[timer]
    )
    trainer.train()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    return [entry | {"seconds": seconds} for entry, seconds in zip(logs, timer.seconds, strict=True)]
