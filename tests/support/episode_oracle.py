"""The naive step over episodes, in float64. It plays each again from its sampled ids, and imports nothing from opsd."""

from itertools import groupby
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoProcessor

from tests.support.checkpoints import EOS, PAD
from tests.support.files import read_rows
from tests.support.games import Shuffled
from tests.support.oracle import dense_metrics, load_plain, means_and_gradients


def sampled_turns(rollout):
    marked = zip(rollout["loss_mask"], rollout["completion_ids"], strict=True)
    runs = groupby(marked, key=lambda pair: pair[0])
    return [[token for _, token in run] for is_sampled, run in runs if is_sampled]


def replay(environment, row, turns, tokenizer):
    """Return the opening, and the content parts that answer each turn but the last."""
    opening = environment.reset(**row) or ""
    answers = [environment.step(tokenizer.decode(turn, skip_special_tokens=True)) for turn in turns[:-1]]
    return opening, [[{"type": "text", "text": answer}] if isinstance(answer, str) else answer for answer in answers]


def read_episode(model, processor, question, turns, answers):
    """Return a model's logits for the sampled ids, and all ids that it read after its prompt.

    The tests' templates write each turn by itself, so a user's turn reads the same wherever it stands.
    """
    has_images = hasattr(processor, "tokenizer")
    texts = []
    for parts, before in zip([question, *answers], [[EOS], *turns], strict=False):
        content = parts if has_images else "".join(part["text"] for part in parts)
        chat = [{"role": "user", "content": content}]
        written = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        texts.append(written if before[-1] == EOS else "<|im_end|>" + written)
    pictures = [[part["image"] for part in parts if part["type"] == "image"] for parts in [question, *answers]]

    ids = []
    positions = []
    for text, shown, turn in zip(texts, pictures, turns, strict=True):
        ids += processor(text=[text], **({"images": [shown]} if shown else {}))["input_ids"][0]
        positions += range(len(ids), len(ids) + len(turn))
        ids += turn
    inputs = _media_inputs(model, processor, texts, pictures, torch.tensor([ids])) if any(pictures) else {}
    model.base_model.rope_deltas = None
    logits = model(input_ids=torch.tensor([ids]), **inputs).logits[0]
    return logits[[position - 1 for position in positions]], ids[positions[0] :]


def _media_inputs(model, processor, texts, pictures, ids):
    """Process the turns that have images as one batch, whose features a model puts into the placeholders in order."""
    illustrated = [(text, shown) for text, shown in zip(texts, pictures, strict=True) if shown]
    texts, pictures = map(list, zip(*illustrated, strict=True))
    processor.tokenizer.pad_token_id = PAD
    batch = processor(text=texts, images=pictures, padding=True, return_tensors="pt")
    inputs = {name: value for name, value in batch.items() if name not in ("input_ids", "attention_mask")}
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = (ids == model.config.image_token_id).long()
    return inputs | {"pixel_values": inputs["pixel_values"].to(model.dtype)}


def oracle_episodes(student_path, teacher_path, rows_path, rollouts, environment):
    """Return the step's mean metrics, and the loss's gradient for each of the student's weights."""
    student = load_plain(student_path)
    teacher = load_plain(teacher_path).requires_grad_(False)
    student_processor = AutoProcessor.from_pretrained(student_path)
    teacher_processor = AutoProcessor.from_pretrained(teacher_path)
    tokenizer = getattr(student_processor, "tokenizer", student_processor)
    rows = {row["id"]: row for row in read_rows(rows_path)}
    samples = []
    for rollout in rollouts:
        row = rows[rollout["id"]]
        turns = sampled_turns(rollout)
        opening, answers = replay(environment(), row, turns, tokenizer)
        pictures = [Image.open(Path(rows_path).parent / name).convert("RGB") for name in row.get("images", ())]
        images = [{"type": "image", "image": picture} for picture in pictures]
        if environment is Shuffled:  # it cannot open the same way twice
            opening = rollout["episode"]["opening"]
        student_question = [*images, {"type": "text", "text": row["prompt"] + opening}]
        hint = row["teacher_prompt"].removeprefix(row["prompt"])
        teacher_question = [*images, {"type": "text", "text": row["prompt"] + opening + hint}]

        student_logits, ids = read_episode(student, student_processor, student_question, turns, answers)
        teacher_logits, _ = read_episode(teacher, teacher_processor, teacher_question, turns, answers)
        assert ids == rollout["completion_ids"]
        samples.append(dense_metrics(student_logits, teacher_logits, beta=0.5))
    return means_and_gradients(samples, student)
