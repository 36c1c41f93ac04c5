"""The held-out divergence and the drift from their definitions: float64, one prompt at a time, plain transformers."""

from pathlib import Path

import torch
from transformers import AutoProcessor

from tests.support.files import read_rows
from tests.support.objectives import dense_divergence
from tests.support.oracle import completion_logits, load_plain, row_inputs


def greedy_reply(model, processor, inputs, max_new_tokens):
    tokenizer = getattr(processor, "tokenizer", processor)
    placeholders = [getattr(model.config, name, None) for name in ("image_token_id", "video_token_id")]
    stop_ids = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()
    reply = []
    while len(reply) < max_new_tokens and not set(reply) & set(stop_ids):
        logits = completion_logits(model, inputs, [*reply, 0])[-1, : len(tokenizer)]
        logits[[token for token in placeholders if token is not None]] = -torch.inf
        reply.append(int(logits.argmax()))
    return reply


@torch.no_grad()
def token_divergences(student_path, teacher_path, rows_path, max_new_tokens, is_drift=False, **loss):
    """Return the divergence at each token of each row's greedy reply, which is the student's unless `is_drift`."""
    student = load_plain(student_path)
    teacher = load_plain(teacher_path)
    student_processor = AutoProcessor.from_pretrained(student_path)
    teacher_processor = AutoProcessor.from_pretrained(teacher_path)
    folder = Path(rows_path).parent
    divergences = []
    for row in read_rows(rows_path):
        student_inputs = row_inputs(student_processor, row, folder)
        teacher_inputs = row_inputs(teacher_processor, row, folder, teacher=not is_drift)
        reply = greedy_reply(teacher if is_drift else student, student_processor, student_inputs, max_new_tokens)
        student_logits = completion_logits(student, student_inputs, reply)
        teacher_logits = completion_logits(teacher, teacher_inputs, reply)[:, : student_logits.shape[1]]
        divergences.append(dense_divergence(student_logits, teacher_logits, reply, **loss))
    return divergences


def naive_divergence(student_path, teacher_path, rows_path, max_new_tokens, **loss):
    return torch.cat(token_divergences(student_path, teacher_path, rows_path, max_new_tokens, **loss)).mean().item()


def naive_drift(student_path, initial_path, rows_path, max_new_tokens):
    return naive_divergence(student_path, initial_path, rows_path, max_new_tokens, is_drift=True, beta=0)
