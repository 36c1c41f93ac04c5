"""Every objective straight from its definition, in float64, one sample at a time. It imports nothing from opsd."""

from collections import defaultdict
from itertools import groupby
from pathlib import Path

import torch
from transformers import AutoProcessor

from tests.support.checkpoints import EOS
from tests.support.files import read_rows
from tests.support.oracle import completion_logits, load_plain, row_inputs


def dense_divergence(ours, theirs, ids, beta=0.5, temperature=1.0, clip=None, top_k=None, sampled_token=False, **more):
    student, teacher = (ours.double() / temperature).softmax(-1), (theirs.double() / temperature).softmax(-1)
    if sampled_token:
        s, t = (each[range(len(ids)), list(ids)].log() for each in (student, teacher))
        bound = more.get("sampled_token_clamp", torch.inf)
        return (s - t).detach().clamp(-bound, bound) * s
    if top_k and top_k < student.shape[1]:
        order = (teacher if more.get("top_k_by") == "teacher" else student).argsort(descending=True)
        ranked = student.gather(1, order), teacher.gather(1, order)
        if more.get("top_k_tail", True):
            student, teacher = (torch.cat([p[:, :top_k], p[:, top_k:].sum(1, keepdim=True)], 1) for p in ranked)
        else:
            student, teacher = (p[:, :top_k] / p[:, :top_k].sum(1, keepdim=True) for p in ranked)
    mixture = beta * teacher + (1 - beta) * student
    terms = beta * teacher * (teacher / mixture).log() + (1 - beta) * student * (student / mixture).log()
    terms = {0: teacher * (teacher / student).log(), 1: student * (student / teacher).log()}.get(beta, terms)
    return (terms if clip is None else torch.where(terms > clip, clip, terms)).sum(1)


def log_probability(logits, ids, temperature):
    return (logits / temperature).log_softmax(-1)[range(len(ids)), list(ids)]


def oracle_objectives(student_path, teacher_path, rows_path, rollouts, table, judge, reward, heat=1.0, **loss):
    """The first step's loss and gradient. `table` has each outcome's weights; `heat` is the sampling temperature."""
    student, teacher = load_plain(student_path), load_plain(teacher_path).requires_grad_(False)
    ours, theirs = AutoProcessor.from_pretrained(student_path), AutoProcessor.from_pretrained(teacher_path)
    samples = {key: [each["completion_ids"] for each in group] for key, group in groupby(rollouts, lambda r: r["id"])}
    streams, folder = defaultdict(list), Path(rows_path).parent
    for row in read_rows(rows_path):
        inputs, group = row_inputs(ours, row, folder), samples.get(row["id"], [])
        told = {"completion_ids": group, "completions": group, "id": [row["id"]] * len(group)}
        right, rewards = judge(**told), torch.tensor(reward(**told), dtype=torch.float64)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4) if len(group) > 1 else rewards * 0
        routes = [table["right" if each else "wrong" if any(right) else "all_wrong"] for each in right]
        for ids, route, advantage in zip(group, routes, advantages, strict=True):
            s = completion_logits(student, inputs, ids)
            t = completion_logits(teacher, row_inputs(theirs, row, folder, teacher=True), ids)[:, : s.shape[1]]
            chosen = log_probability(s, ids, heat)
            evidence = (advantage.sign() * (log_probability(t, ids, heat) - chosen.detach())).exp().clamp(0.8, 1.2)
            terms = {"distil": dense_divergence(s, t, ids, **loss), "grpo": -advantage * chosen}
            terms["rlsd"] = -advantage * (0.5 + 0.5 * evidence) * chosen
            for name in route.keys() - {"sft"}:
                streams[name].append(route[name] * terms[name])
        if weight := max(route.get("sft", 0) for route in routes or [table["right"]]):
            ids = [*ours.tokenizer.encode(row["answer"]), EOS]
            streams["sft"].append(-weight * log_probability(completion_logits(student, inputs, ids), ids, 1))
    parts = {f"loss/{name}": torch.cat(values).mean() for name, values in streams.items()}
    total = sum(parts.values())
    total.backward()
    gradients = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in student.named_parameters()}
    metrics = {"loss": total} | (parts if len(parts) > 1 else {})
    return {name: value.item() for name, value in metrics.items()}, gradients
