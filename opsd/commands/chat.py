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
from opsd.holders import open_student, trained_settings
from opsd.models import PretrainedModel
from opsd.reporting import set_up_messages
from opsd.setup import load_for_inference, student_dtype


def chat(
    config: Config,
    prompt: str | None,
    images: Sequence[Path],
    system: str | None,
    max_new_tokens: int,
    temperature: float,
) -> None:
    """Chat with `student.model`. With a `prompt`, print its reply and return."""
    if prompt is not None and not prompt.strip() and not images:
        raise UserError("--prompt is empty.")
    set_up_messages(is_main=True)
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    with _explaining_memory():
        with redirect_stdout(sys.stderr):
            trained = trained_settings(config.student.model)
            pretrained = _open_as_trained(config, trained)
            conversation = Conversation(pretrained.family, system, max_new_tokens)
            for image in images:
                conversation.add_image(image)
            conversation.prompt_for(prompt or "?")  # a mistake shows before the weights load
            model = load_for_inference(pretrained, student_dtype(config, device), device)
            decoder = Decoder(pretrained, model, temperature, trained.rollout.stop if trained else ())
        if prompt is None:
            converse(conversation, decoder)
        else:
            print_reply(conversation, decoder, prompt)


def _open_as_trained(config: Config, trained: Config | None) -> PretrainedModel:
    """Open the model on the plain path, with the settings of its run wherever the command line gives none."""
    student = _over_trained(config.student, trained.student) if trained else config.student
    train = config.train.model_copy(update={"backbone": "plain"})
    pretrained = open_student(config.model_copy(update={"student": student, "train": train}))
    if student.quantization is None and "quantization" in student.model_fields_set:  # not even as it was trained
        return replace(pretrained, quantization=None)
    return pretrained


def _over_trained(given: StudentSettings, trained: StudentSettings) -> StudentSettings:
    # The model records the commit of its base, while the run's revision may be a branch that has moved since. And a
    # run may be someone else's, whose trust in a processor's code is not the user's.
    processor = {key: value for key, value in trained.processor.items() if key not in ("revision", "trust_remote_code")}
    inherited = {
        "processor": processor | given.processor,
        "chat_template_kwargs": trained.chat_template_kwargs | given.chat_template_kwargs,
    }
    return given.model_copy(update=inherited)


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        remedy = "Try --student.dtype bfloat16, --student.quantization nf4, or a shorter conversation."
        raise UserError(f"Out of memory. {remedy}\n{first_line(error)}") from None
