"""A naive trainer for any method: float64, one sample at a time, on a run's logged samples. It uses no code of opsd."""

import copy
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from tests.support.checkpoints import EOS
from tests.support.files import read_rows
from tests.support.gradients import assert_gradients_match
from tests.support.oracle import chat_inputs, completion_logits, load_plain

# With so large an epsilon, Adam is nearly linear in the gradient, and does not magnify rounding.
RATE, EPSILON = 0.1, 1.0
LINEAR_STEPS = {"train.learning_rate": RATE, "train.adam_epsilon": EPSILON, "train.max_grad_norm": 0}


@dataclass(eq=False)
class Reply:
    row: dict
    ids: list
    text: str = ""
    reward: float = 0.0
    feedback: str = ""


class Naive:
    """Each step takes all rows in the file's order."""

    def __init__(self, student, rows_path, rollouts):
        self.student, self.processor = load_plain(student), AutoProcessor.from_pretrained(student)
        self.initial, self.rows, self._rollouts = self.snapshot(), read_rows(rows_path), rollouts
        self._folder = Path(rows_path).parent
        self._inputs = {}  # by a prompt's text and pixels

    def snapshot(self):
        return copy.deepcopy(self.student).requires_grad_(False)

    def groups(self, step=1):
        lines = [line for line in self._rollouts if line["step"] == step]
        return [
            [
                Reply(row, line["completion_ids"], line["text"], line.get("reward"), line.get("feedback"))
                for line in lines
                if line["id"] == row["id"]
            ]
            for row in self.rows
        ]

    def samples(self, step=1):
        return [reply for group in self.groups(step) for reply in group]

    def demonstration(self, row):
        return Reply(row, [*self.processor.tokenizer.encode(row["answer"]), EOS])

    def pictures(self, row, column="images"):
        return [Image.open(self._folder / name).convert("RGB") for name in row.get(column, row.get("images", []))]

    def read(self, model, reply, text=None, pictures=None):
        """Log-probabilities at each of the reply's tokens, after the student's prompt unless another is given."""
        pictures = self.pictures(reply.row) if pictures is None else pictures
        inputs = self._inputs_for(text or reply.row["prompt"], pictures)
        width = len(self.student.lm_head.weight)
        return completion_logits(model, inputs, reply.ids)[:, :width].log_softmax(-1)

    def read_privileged(self, model, reply):
        return self.read(model, reply, reply.row.get("teacher_prompt"), self.pictures(reply.row, "teacher_images"))

    def gradient_of(self, loss):
        """As `assert_step_matches` takes it."""
        loss.backward()
        weights = self.student.named_parameters()
        return {"loss": loss.item()}, {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in weights}

    def train(self, method, steps):
        """`method(self, step)` yields a loss for each update, which is applied before it goes on."""
        trained = [weight for name, weight in self.student.named_parameters() if "vision_tower" not in name]
        optimizer, self.metrics = torch.optim.AdamW(trained, RATE, eps=EPSILON, weight_decay=0), []
        for step in range(1, steps + 1):
            losses, norms = [], []
            for loss in method(self, step):
                for weight, gradient in zip(
                    trained, torch.autograd.grad(loss, trained, materialize_grads=True), strict=True
                ):
                    weight.grad = gradient
                losses.append(loss.item())
                norms.append(torch.cat([weight.grad.flatten() for weight in trained]).norm().item())
                optimizer.step()
            self.metrics.append({"loss": fmean(losses), "grad_norm": fmean(norms)})
        return self

    def assert_matches(self, result):
        """Each step's loss and gradient norm, and what all the gradients made of each weight."""
        assert result.rollouts == self._rollouts
        for logged, expected in zip(result.steps, self.metrics, strict=True):
            assert {name: logged[name] for name in expected} == pytest.approx(expected, rel=2e-4, abs=2e-6)
        before = dict(self.initial.named_parameters())
        found, expected = (
            {name: (weight - before[name]).detach() for name, weight in model.named_parameters()}
            for model in (load_plain(result.folder / "final"), self.student)
        )
        assert_gradients_match(found, expected, 2e-3)  # float32 weights hold a small change only roughly

    def _inputs_for(self, text, pictures):
        key = text, *((picture.size, picture.tobytes()) for picture in pictures)
        if key not in self._inputs:
            self._inputs[key] = chat_inputs(self.processor, text, pictures)
        return self._inputs[key]


def chosen(logprobs, reply, temperature=1.0):
    return (logprobs / temperature).log_softmax(-1)[range(len(reply.ids)), reply.ids]


def kl(first, second):
    return (first.exp() * (first - second)).sum(-1)
