"""The run folder, the console and the exported model."""

from collections import Counter

import pytest
import torch
from transformers import AutoProcessor

from opsd.config.loading import load_config
from tests.support import checkpoints
from tests.support.files import copy_checkpoint, edited_json, edited_weights, key_ending, write_rows
from tests.support.oracle import load_plain
from tests.support.ranks import train
from tests.support.runs import undocumented


@pytest.fixture(scope="module")
def run(base, rows, tmp_path_factory):
    settings = {"data.eval": rows, "train.steps": None, "train.epochs": 2, "train.prompts_per_step": 3}
    settings |= {"train.eval_every": 2, "train.save_every": 2, "rollout.samples_per_prompt": 2}
    return train(tmp_path_factory.mktemp("outputs"), base | settings, 2).succeeded()


def test_epochs_train_every_row_equally_often(run):
    assert [step["step"] for step in run.steps] == [1, 2, 3, 4, 5]
    assert Counter(rollout["id"] for rollout in run.rollouts) == {f"r{n}": 4 for n in range(7)}


def test_accuracy_is_measured_before_during_and_after(run):
    assert [line["step"] for line in run.evaluations] == [0, 2, 4, 5]
    assert ["eval/teacher_accuracy" in line for line in run.evaluations] == [True, False, False, False]


def test_metrics_describe_the_samples_of_all_ranks(run, student):
    tokenizer = AutoProcessor.from_pretrained(student).tokenizer
    for step in run.steps:
        lengths = [len(rollout["completion_ids"]) for rollout in run.rollouts if rollout["step"] == step["step"]]
        assert step["completion/mean_length"] == pytest.approx(sum(lengths) / len(lengths))
        assert (step["completion/max_length"], step["completion/tokens"]) == (max(lengths), sum(lengths))
    assert all(tokenizer.decode(r["completion_ids"], skip_special_tokens=True) == r["text"] for r in run.rollouts)


def test_every_metric_is_documented(run):
    assert undocumented(run.steps[0] | run.evaluations[0]) == []


def test_the_console_shows_progress(run):
    assert run.output.count("step 5/5  loss ") == 1 and "KL fwd" in run.output and " left" in run.output


def test_the_resolved_settings_load_again(run):
    config = load_config(str(run.folder / "config.yaml"))
    assert (config.train.epochs, config.train.steps, config.train.max_tokens_per_micro_batch) == (2, None, 16384)


def test_rollouts_are_written_on_logged_steps_only(tmp_path, base):
    result = train(tmp_path, base | {"train.steps": 5, "logging.rollouts_every": 2}).succeeded()
    assert {rollout["step"] for rollout in result.rollouts} == {2, 4}


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_the_same_model_and_prompt_give_zero_loss_and_a_warning(tmp_path, base, rows, student, beta):
    same = write_rows(tmp_path / "same.jsonl", [{"prompt": "Hm?", "images": [rows.replace("rows.jsonl", "0.png")]}])
    result = train(tmp_path, base | {"teacher.model": "self", "data.train": same, "loss.beta": beta}).succeeded()
    assert "nothing to learn" in result.output
    assert (result.steps[0]["loss"], result.steps[0]["grad_norm"]) == (0, 0)
    # The one row fills all seven places of the step, and each place has samples of its own.
    assert len({tuple(rollout["completion_ids"]) for rollout in result.rollouts}) > 15


def test_privilege_changes_the_loss_and_not_the_samples(tmp_path, base, rows):
    row = {"prompt": "Hm?", "images": [rows.replace("rows.jsonl", "0.png")], "hint": "Left.", "bbox": [4, 4, 40, 30]}
    settings = base | {"teacher.model": "self", "data.train": write_rows(tmp_path / "one.jsonl", [row])}
    privileges = [{"teacher.prompt_template": "{{ hint }} {{ prompt }}"}, {"teacher.crop": "alone"}]
    privileges += [{"teacher.crop": "beside"}, {"teacher.processor": {"image_mean": [0.1, 0.1, 0.1]}}]
    runs = [train(tmp_path / str(n), settings | privilege).succeeded() for n, privilege in enumerate(privileges)]
    assert all(run.rollouts == runs[0].rollouts and "nothing to learn" not in run.output for run in runs)
    assert len({run.steps[0]["loss"] for run in runs} - {0}) == 4


def test_only_our_sampling_settings_apply(tmp_path, base, student):
    narrow = copy_checkpoint(student, tmp_path / "narrow")
    with edited_json(f"{narrow}/generation_config.json") as generation:
        generation.update(top_k=1, repetition_penalty=5.0, temperature=0.1)
    plain = train(tmp_path / "plain", base).succeeded()
    assert train(tmp_path, base | {"student.model": narrow}).succeeded().rollouts == plain.rollouts


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("own_head", [False, True])
def test_the_head_survives_when_the_tying_flags_disagree(tmp_path, base, student, own_head, stage):
    start = copy_checkpoint(student, tmp_path / "start")
    with edited_json(f"{start}/config.json") as config:
        config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"] = False, True
    with edited_weights(start) as weights:
        head = weights[key_ending(weights, "embed_tokens.weight")]
        if own_head:
            head = weights["lm_head.weight"] = head.flip(0)
    settings = {"student.model": start, "train.zero_stage": stage, "train.learning_rate": 1e-4}
    final = load_plain(train(tmp_path, base | settings, 2).succeeded().folder / "final", torch.float32)
    assert 0 < (final.lm_head.weight - head).abs().max() < 2e-4
    assert (final.lm_head.weight is final.get_input_embeddings().weight) != own_head


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_the_final_model_generates_in_plain_transformers(tmp_path, base, student, lora):
    settings = {"student.lora": lora, "train.learning_rate": 0.01, "train.zero_stage": 3}
    final = train(tmp_path, base | settings, 2).succeeded().folder / "final"
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hm?"}]}]
    inputs = AutoProcessor.from_pretrained(final).apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt"
    )
    model = load_plain(final)
    assert model.generate(**inputs, max_new_tokens=2, min_new_tokens=2).shape[1] == inputs["input_ids"].shape[1] + 2
    assert not torch.allclose(model(**inputs).logits, load_plain(student)(**inputs).logits, atol=1e-3)


def test_heads_of_the_real_widths(tmp_path, base):
    student = checkpoints.llava_onevision(tmp_path / "student", hidden=16, head=152000, tied=True)
    teacher = checkpoints.llava_onevision(tmp_path / "teacher", seed=1, hidden=24, head=152128)
    settings = {"student.model": student, "teacher.model": teacher, "train.steps": 3, "train.learning_rate": 0.01}
    result = train(tmp_path, base | settings | {"rollout.samples_per_prompt": 1}).succeeded()
    assert result.steps[-1]["loss"] < result.steps[0]["loss"]
    assert result.steps[0]["entropy/student"] > 11  # over the whole head: the tokenizer's 261 ids would give under 6
    assert max(token for rollout in result.rollouts for token in rollout["completion_ids"]) < 261
