"""The tokens' details are the oracle's, cost no forward, and stay bounded on disk."""

import base64
import io
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
from PIL import Image
from transformers import AutoProcessor

from opsd.reporting.sample_files import read_samples
from tests.support import checkpoints
from tests.support.files import read_rows, write_picture, write_rows
from tests.support.oracle import completion_logits, dense_metrics, load_plain, row_inputs
from tests.support.ranks import train
from tests.support.runs import final_weights
from tests.support.steps import around_each_step


@pytest.mark.parametrize(("ranks", "layout"), [(1, {}), (2, {"train.max_tokens_per_micro_batch": 125})])
def test_each_tokens_details_and_the_kl_by_position_match_the_oracle(
    tmp_path, base, student, teacher, rows, ranks, layout
):
    result = train(tmp_path, base | layout | {"logging.explained_prompts": 7}, ranks).succeeded()
    (record,) = read_samples(result.folder)
    shown = {example["id"]: iter(example["completions"]) for example in record["examples"]}
    processor, models = AutoProcessor.from_pretrained(student), (load_plain(student), load_plain(teacher))
    by_id, loss, second_to_fourth, seen, compared = {row["id"]: row for row in read_rows(rows)}, Counter(), [], set(), 0
    for rollout in result.rollouts:
        ids, row = tuple(rollout["completion_ids"]), by_id[rollout["id"]]
        ours, theirs = (
            completion_logits(model, row_inputs(processor, row, Path(rows).parent, side), ids)[:, :272].detach()
            for model, side in zip(models, (False, True), strict=True)
        )
        metrics = dense_metrics(ours, theirs, beta=0.5)
        second_to_fourth += metrics["kl/reverse"][1:4].tolist()
        for token, value in zip(ids, metrics["loss"].tolist(), strict=True):
            loss[token] += value / result.steps[0]["completion/tokens"]
        if (rollout["id"], ids) in seen or not (completion := next(shown[rollout["id"]], None)):
            continue
        seen.add((rollout["id"], ids))
        for at, token in enumerate(completion["tokens"]):
            chances, top = theirs[at].softmax(-1), theirs[at].softmax(-1).topk(5)
            expected = [ours[at].softmax(-1)[ids[at]], chances[ids[at]], metrics["loss"][at], *top.values]
            found = [token["student"], token["teacher"], token["divergence"], *(p for _, p in token["preferred"])]
            assert found == pytest.approx([each.item() for each in expected], rel=2e-3)
            assert [text for text, _ in token["preferred"]] == [
                processor.decode([each]) for each in top.indices.tolist()
            ]
            compared += 1
    assert compared > 30
    heaviest = {token["id"]: token["loss"] for token in record["heaviest"]}
    assert heaviest == pytest.approx(dict(loss.most_common(len(heaviest))), rel=1e-3) and len(heaviest) > 20
    assert record["loss"] == pytest.approx(result.steps[0]["loss"])
    mean = sum(second_to_fourth) / len(second_to_fourth)
    assert result.steps[0]["position/2-4/kl/reverse"] == pytest.approx(mean, rel=1e-4)


def count_forwards(folder):
    def wrapper(pipeline, take, step):
        def note(*_):
            with (folder / "forwards").open("a") as file:
                file.write(".")

        for backbone in pipeline.models.backbones:
            backbone.decoder.register_forward_hook(note)
        return take()

    around_each_step(wrapper)


def test_recording_takes_no_forward_and_changes_no_weight(tmp_path, base):
    runs = [
        train(
            tmp_path / str(count),
            base | {"logging.explained_prompts": count},
            prepare=partial(count_forwards, tmp_path / str(count)),
        )
        for count in (0, 4)
    ]
    assert [len(read_samples(run.succeeded().folder)) for run in runs] == [0, 1]
    assert (tmp_path / "0/forwards").read_text() == (tmp_path / "4/forwards").read_text() != ""
    assert final_weights(runs[0].folder) == final_weights(runs[1].folder)


def test_long_prompts_many_pictures_and_long_completions_are_cut_and_say_so(tmp_path, base):
    images = [write_picture(tmp_path / f"{n}.png", 900, 600, seed=n) for n in range(6)]
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a" * 4500 + " Why?", "images": images}])
    settings = {"student.model": checkpoints.llava_onevision(tmp_path / "m", context=8192), "teacher.model": "self"}
    settings |= {"data.train": rows, "rollout.min_new_tokens": 520, "rollout.max_new_tokens": 520}
    (record,) = read_samples(train(tmp_path, base | settings | {"train.prompts_per_step": 1}).succeeded().folder)
    (example,) = record["examples"]
    side = example["student"]
    assert len(side["prompt"]) < 4050 and "characters …]" in side["prompt"] and side["prompt"].endswith("Why?")
    assert (side["pictures"], side["media"], example["teacher"]["pictures"]) == ([0, 1, 2, 3], 6, [0, 1, 2, 3])
    assert [Image.open(io.BytesIO(base64.b64decode(each))).size for each in record["pictures"]] == [(448, 299)] * 4
    assert [(len(each["tokens"]), each["length"]) for each in example["completions"]] == [(512, 520)] * 2


def test_without_a_teacher_the_demonstration_is_shown(tmp_path, base):
    (record,) = read_samples(train(tmp_path, base | {"loss.routing": "sft"}).succeeded().folder)
    (completion,) = record["examples"][0]["completions"]
    assert record["examples"][0]["teacher"] is None and completion["reference"]
    assert [(token["text"], sorted(token)) for token in completion["tokens"]] == [
        (text, ["student", "text"]) for text in ("a", "<|im_end|>")
    ]
