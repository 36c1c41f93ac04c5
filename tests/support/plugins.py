"""Plug-ins that work, and plug-ins that fail in every way that a user's can."""

import os
import sys
from pathlib import Path

import torch

import opsd
from examples.jsd import jsd


def faulty(batch, fault, step=1, when_moved=False):
    """From `step` on, it fails for row r4 only, and so on one rank. A step of 0 fails in the trial too."""
    loss, is_due = jsd(batch), batch.step >= step and any(row["id"] == "r4" for row in batch.rows)
    if (step and not is_due) or os.environ.get("MENDED"):
        return loss
    assert not when_moved or not torch.allclose(batch.logprobs, batch.old_logprobs)
    faults = {
        "raises": lambda: 1 / 0,
        "exits": lambda: sys.exit(3),
        "mean": loss.mean,
        "column": lambda: loss[:, None],
        "nothing": lambda: None,
        "nan": lambda: loss * torch.nan,
        "nan gradient": lambda: (loss - loss.detach()).sqrt(),
        "detached": loss.detach,
        "other gradient": lambda: loss.detach().requires_grad_(),
        "nan metric": lambda: batch.log("odd", torch.nan),
        "no such teacher": lambda: batch.teachers["othre"],
        "no such column": lambda: batch.rows[0]["level"],
        "late reference": lambda: batch.teachers["reference"],
        "late rewards": lambda: batch.rewards,
    }
    return faults[fault]()


def faulty_weights(samples, fault, trial=True):
    weights = [torch.ones(len(sample.ids)) for sample in samples]
    if not trial and len({sample.row["id"] for sample in samples}) == 1:
        return weights
    faults = {
        "raises": lambda: {}["key"],
        "too few": lambda: weights[1:],
        "nothing": lambda: None,
        "too long": lambda: [torch.ones(len(each) + 1) for each in weights],
        "nan": lambda: [each / 0 for each in weights],
    }
    return faults[fault]()


def faulty_context(row, samples, fault):
    faults = {
        "raises": lambda: row["level"],
        "number": lambda: 3,
        "too few": lambda: ["Hm?"],
        "one image": lambda: opsd.TeacherPrompt(images="a.png"),
        "tensor": lambda: opsd.TeacherPrompt(images=[torch.zeros(3, 8, 8)]),
        "logprobs": lambda: str(samples[0].logprobs),
        "missing image": lambda: opsd.TeacherPrompt(images=["gone.png"] * (row["id"] == "r4")),
    }
    return faults[fault]()


def context_without_r4(row):
    return {"r4": None}.get(row["id"], f"Look closely. {row.question}")


def with_hint(row):
    return f"It is {row['answer']}. {row.question}"


def other_on_r3(batch):
    """The trial's row is r0, so it does not see `other` being read."""
    loss, on_r3 = jsd(batch), torch.tensor([row["id"] == "r3" for row in batch.rows])
    if on_r3.any():
        loss = loss - on_r3 * (batch.teachers["other"].softmax(-1) * batch.student_logits.log_softmax(-1)).sum(-1)
    return loss


def in_place(batch):
    student, teacher = batch.student_logits, batch.teacher_logits
    student /= 2
    teacher.zero_()
    return 0 * student.sum(-1)


def noisy(batch):
    return jsd(batch) * torch.rand(len(batch.ids))


def entropy_only(batch):
    return -(batch.student_logits.softmax(-1) * batch.student_logits.log_softmax(-1)).sum(-1)


def by_likelihood(samples):
    return [(sample.logprobs - sample.teacher_logprobs).sigmoid() for sample in samples]


def ones_by_a_detour(samples):
    return [(sample.logprobs + sample.teachers["reference"]).sign().neg() for sample in samples]


def records_what_it_is_given(batch, folder):
    fields = batch.sample_ids, batch.group_ids, batch.positions, batch.ids, batch.rewards, batch.advantages
    with Path(folder, f"tokens-{os.getpid()}.txt").open("a") as file:
        for row, sample, *values in zip(batch.rows, batch.samples, *(each.tolist() for each in fields), strict=True):
            print((batch.student_logits.shape[1], row["id"], sample.text, *values), file=file)
    batch.log("position", batch.positions)
    batch.log("first", batch.ids[batch.positions == 0])
    batch.log("step", batch.step)
    return jsd(batch)


class Journal(opsd.Callback):
    """Its state is every event so far."""

    def __init__(self, stop_at=None, fail_at=None):
        self.events, self._stop_at, self._fail_at = [], stop_at, fail_at

    def on_step_end(self, event):
        self.events.append(f"step {event.step} of {event.steps}: {len(event.rollouts)} samples")
        assert event.step != self._fail_at, "out of patience"
        event.metrics["custom/events"] = len(self.events)
        event.should_stop = event.step == self._stop_at

    def on_evaluate(self, event):
        self.events.append(f"evaluation {event.step}: {event.metrics['eval/accuracy']}")

    def on_save(self, event):
        self.events.append(f"save {event.checkpoint.name}")

    def on_train_end(self, event):
        if event.finished:
            (event.output_dir / "journal.txt").write_text("\n".join(self.events))

    def state_dict(self):
        return {"events": self.events}

    def load_state_dict(self, state):
        self.events = state["events"]


class Misspelt:
    def on_step_ends(self, event): ...


class OfTransformers:
    def on_step_end(self, args, state, control): ...


class Forgetful(opsd.Callback):
    def state_dict(self):
        return {"count": 1}


class Unstorable(Journal):
    def state_dict(self):
        return {"folder": Path()}


NOT_CALLABLE = 3
