import torch
from transformers import AutoProcessor

from tests.support.checkpoints import IMAGE, VIDEO
from tests.support.files import read_rows, write_rows
from tests.support.oracle import chat_inputs, load_plain
from tests.support.ranks import train


def test_each_row_counts_once_and_each_side_answers_its_own_view(tmp_path, base, teacher, rows):
    """Three of seven rows have the student's greedy reply as their answer, and two have the teacher's."""
    model, processor = load_plain(teacher, torch.float32), AutoProcessor.from_pretrained(teacher)
    media = rows.removesuffix("rows.jsonl")

    def reply(text, images):
        inputs = chat_inputs(processor, text, [media + name for name in images])
        ids = model.generate(**inputs, max_new_tokens=8, suppress_tokens=[IMAGE, VIDEO, *range(261, 288)])
        return processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    held_out = []
    for row, side in zip(read_rows(rows), ["s", "t", "-", "s", "-", "t", "s"], strict=True):
        row["teacher_prompt"] = "Now, " + row["prompt"].upper()
        images = row.get("images", [])
        replies = {"s": reply(row["prompt"], images), "-": "neither says this"}
        replies["t"] = reply(row["teacher_prompt"], row.get("teacher_images", images))
        assert replies["s"] != replies["t"]
        held_out.append(row | {"answer": replies[side]})
    settings = {"student.model": teacher, "data.eval": write_rows(tmp_path / "held.jsonl", held_out)}
    settings |= {"data.media_root": media, "train.zero_stage": 3, "rollout.min_new_tokens": 8}
    settings |= {"train.prompts_per_step": 2, "rollout.samples_per_prompt": 1}
    before, _ = train(tmp_path, base | settings, 2).succeeded().evaluations
    assert (before["eval/accuracy"], before["eval/teacher_accuracy"]) == (3 / 7, 2 / 7)
