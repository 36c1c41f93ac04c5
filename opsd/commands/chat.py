"""`opsd chat`: one reply from a model, or a conversation with it."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path

import torch

from opsd.chatting import Conversation, Decoder, converse, print_reply
from opsd.config import Config, StudentSettings
from opsd.errors import UserError, first_line, is_out_of_memory
from opsd.holders import load_run_config, open_student
from opsd.models import PretrainedModel
from opsd.reporting import set_up_console_logging
from opsd.setup import load_for_inference, student_dtype


def chat(
    config: Config,
    prompt: str | None,
    images: Sequence[Path],
    system: str | None,
    max_new_tokens: int,
    temperature: float,
) -> None:
    """Load `student.model`, and print its reply to `prompt`. If that is None, chat on standard input instead."""
    if prompt is not None and not prompt.strip() and not images:
        raise UserError("--prompt is empty.")
    set_up_console_logging(is_main=True)
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    with _explaining_memory():
        with redirect_stdout(sys.stderr):
            run_config = load_run_config(config.student.model)
            pretrained = _open_as_trained(config, run_config)
            conversation = Conversation(pretrained.family, system, max_new_tokens)
            for image in images:
                conversation.add_image(image)
            conversation.prompt_for(prompt or "?")  # so that a bad prompt fails before the weights load
            model = load_for_inference(pretrained, student_dtype(config, device), device)
            stop_strings = run_config.rollout.stop if run_config else ()
            decoder = Decoder(pretrained, model, temperature, stop_strings)
        if prompt is None:
            converse(conversation, decoder)
        else:
            print_reply(conversation, decoder, prompt)


def _open_as_trained(config: Config, run_config: Config | None) -> PretrainedModel:
    """Open the model with the settings of the run that trained it, except where the command line overrides them.

    `run_config` is None for a model that opsd did not train. The model takes the plain path, which calls its own
    transformers forward.
    """
    student = config.student
    if run_config:
        student = _inherit_run_settings(student, run_config.student)
    train = config.train.model_copy(update={"backbone": "plain"})
    pretrained = open_student(config.model_copy(update={"student": student, "train": train}))
    # An explicit `--student.quantization null` also undoes the quantization that the model was trained with.
    if student.quantization is None and "quantization" in student.model_fields_set:
        return replace(pretrained, quantization=None)
    return pretrained


def _inherit_run_settings(requested: StudentSettings, trained: StudentSettings) -> StudentSettings:
    """Return the `requested` settings, with the processor and chat template options of `trained` as defaults."""
    # The revision is not inherited: the model records its base's commit, while the run may name a branch that has
    # moved. Nor is the trust in remote code, since the run may be someone else's.
    processor = {key: value for key, value in trained.processor.items() if key not in ("revision", "trust_remote_code")}
    merged = {
        "processor": processor | requested.processor,
        "chat_template_kwargs": trained.chat_template_kwargs | requested.chat_template_kwargs,
    }
    return requested.model_copy(update=merged)


@contextmanager
def _explaining_memory() -> Iterator[None]:
    """Turn an out-of-memory error inside the block into a `UserError` that suggests what to change."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        remedy = "Try --student.dtype bfloat16, --student.quantization nf4, or a shorter conversation."
        raise UserError(f"Out of memory. {remedy}\n{first_line(error)}") from None
