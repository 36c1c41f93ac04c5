"""Checks of `opsd eval` that the short suite and the nightly one share."""

from pathlib import Path

import torch
from transformers import AutoProcessor

from tests.support.checkpoints import IMAGE, VIDEO
from tests.support.files import read_rows, write_rows
from tests.support.oracle import load_plain, row_inputs
from tests.support.ranks import run_ranks, train, write_config


def command(name, folder, settings, *arguments, ranks=1):
    """Run `opsd NAME` with a config file that holds `settings`."""
    return run_ranks(folder, [name, "--config", write_config(folder, settings), *map(str, arguments)], ranks)


def generated(model, processor, inputs, **options):
    """Return the greedy reply of plain transformers."""
    ids = model.generate(**inputs, do_sample=False, **options)
    return processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def check_a_run_answers_as_generate_does(folder, settings, rows):
    """Train one step, then score the run, its checkpoint and the untrained student against plain transformers."""
    settings = settings | {"train.learning_rate": 0.03, "data.eval": rows}
    run = train(folder, settings).succeeded().folder
    checkpoint = run / "checkpoints/step-000001"
    expected = _generated_replies(run / "final", rows)

    def replies(*arguments, ranks=1):
        command("eval", folder, settings, *arguments, ranks=ranks).succeeded()
        return [(prediction["id"], prediction["text"]) for prediction in read_rows(run / "predictions.jsonl")]

    assert replies("--checkpoint", run, ranks=2) == expected
    assert replies("--checkpoint", checkpoint) == expected
    assert replies() != expected

    # Earlier predictions are kept under numbered names.
    models = {
        "predictions-1.jsonl": str(run / "final"),
        "predictions-2.jsonl": str(checkpoint),
        "predictions.jsonl": settings["student.model"],
    }
    for name, model in models.items():
        assert {prediction["model"] for prediction in read_rows(run / name)} == {model}


def _generated_replies(model_folder, rows):
    model = load_plain(model_folder, torch.float32)
    processor = AutoProcessor.from_pretrained(model_folder)
    options = {"max_new_tokens": 8, "suppress_tokens": [IMAGE, VIDEO, *range(261, 272)]}
    replies = []
    for row in read_rows(rows):
        inputs = row_inputs(processor, row, Path(rows).parent)
        replies.append((row["id"], generated(model, processor, inputs, **options)))
    return replies


def two_sampled_sets(rows):
    """Return settings that split `rows` into the held-out sets "first" and "b", and sample four replies to each."""
    # The sets lie beside the rows, since the paths of their images are relative.
    folder = Path(rows).parent
    first = write_rows(folder / "a.jsonl", read_rows(rows)[0::2])
    second = write_rows(folder / "b.jsonl", read_rows(rows)[1::2])
    return {
        "data.eval": [{"path": first, "name": "first"}, second],
        "data.answer_match": "tests.support.rewards:lucky",
        "eval.samples": 4,
        "eval.temperature": 1.5,
        "eval.top_k": 0,
        "eval.max_new_tokens": 2,
        "rollout.top_k": 1,
    }
