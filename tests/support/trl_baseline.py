"""TRL's DistillationTrainer on native rows with one image or none, for the parity test and the benchmark."""

import time
from collections import Counter
from pathlib import Path

import torch
from datasets import Dataset
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, TrainerCallback
from trl import DistillationConfig, DistillationTrainer

from tests.support.files import read_rows
from tests.support.forced_turns import force_trl


def _now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class _StepTimer(TrainerCallback):
    def __init__(self):
        self.steps, self._phases = [], Counter()

    def time_calls(self, phase, owner, method):
        call = getattr(owner, method)

        def timed(*arguments, **named):
            start = _now()
            result = call(*arguments, **named)
            self._phases[f"time/{phase}"] += _now() - start
            return result

        setattr(owner, method, timed)

    def on_train_begin(self, *_, **__):
        self._last = _now()

    def on_step_end(self, *_, **__):
        seconds, self._last = _now() - self._last, _now()
        self.steps.append({"time/step": seconds, **self._phases, "time/rest": seconds - self._phases.total()})
        self._phases.clear()


class _ShortFirstStep(TrainerCallback):
    """Caps the completions of the first step, so that warming up is quick."""

    def __init__(self, generation_config, tokens):
        self._generation_config = generation_config
        self._usual_tokens = generation_config.max_new_tokens
        generation_config.max_new_tokens = tokens

    def on_step_end(self, *_, **__):
        self._generation_config.max_new_tokens = self._usual_tokens


def train_with_trl(
    folder,
    student,
    teacher,
    rows_path,
    *,
    prompts_per_step,
    samples=1,
    generation=None,
    first_step_tokens=None,
    dtype=torch.float32,
    processor_settings=None,
    micro_batches=1,
    tools=None,
    environment_factory=None,
    script=None,
    **arguments,
):
    """One pass over the rows, with the tower frozen. Returns each step's log, with its times.

    TRL has no sample groups, so each row is repeated `samples` times in its batch. A `script` forces the turns, and
    each log then has the step's `episodes`.
    """
    rows = [
        {name: value for name, value in row.items() if name != "images"}
        | {"prompt": [{"role": "user", "content": row["prompt"]}]}
        | ({"image": Image.open(Path(rows_path).parent / row["images"][0]).convert("RGB")} if "images" in row else {})
        for row in read_rows(rows_path)
        for _ in range(samples)
    ]
    processor = AutoProcessor.from_pretrained(student, padding_side="left", **processor_settings or {})
    kind = AutoModelForImageTextToText if "image" in rows[0] else AutoModelForCausalLM
    model, teacher_model = (kind.from_pretrained(path, dtype=dtype, use_kernels=False) for path in (student, teacher))
    if "image" in rows[0]:
        model.get_encoder("image").requires_grad_(False)
    barred = [getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video")]
    words = len(getattr(processor, "tokenizer", processor))
    barred = [*filter(None, barred), *range(words, model.config.get_text_config().vocab_size)]
    settings = DistillationConfig(
        output_dir=str(folder),
        per_device_train_batch_size=prompts_per_step * samples // micro_batches,
        gradient_accumulation_steps=micro_batches,
        num_train_epochs=1,
        shuffle_dataset=False,
        generation_kwargs={"suppress_tokens": barred or None, **(generation or {})},
        bf16=False,  # this would autocast; the weights have their dtype already
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{"activation_checkpointing": False} | arguments,
    )
    timer = _StepTimer()
    trainer = DistillationTrainer(
        model,
        teacher_model,
        settings,
        Dataset.from_list(rows),
        processing_class=processor,
        callbacks=[timer],
        tools=tools,
        environment_factory=environment_factory,
    )
    if first_step_tokens:
        trainer.add_callback(_ShortFirstStep(trainer.generation_config, first_step_tokens))
    timer.time_calls("sample", model, "generate")
    timer.time_calls("teacher", teacher_model.base_model, "forward")
    played = force_trl(trainer, script) if script else None
    trainer.train()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    if script:
        logs = [entry | {"episodes": episodes} for entry, episodes in zip(logs, played, strict=True)]
    return [entry | times for entry, times in zip(logs, timer.steps, strict=True)]
