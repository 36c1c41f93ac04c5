"""`opsd eval` of a fully trained model and of the real SmolVLM, and sampled evaluations across a kill."""

import signal

import torch
from huggingface_hub import snapshot_download
from transformers import AutoProcessor

from opsd.data.images import load_image
from tests.support.checks.commands.eval_command import (
    check_a_run_answers_as_generate_does,
    command,
    generated,
    two_sampled_sets,
)
from tests.support.files import SHARED_DATA, needs_shared_data, read_rows
from tests.support.interruptions import train_until
from tests.support.oracle import chat_inputs, load_plain
from tests.support.parts import read_examples
from tests.support.ranks import train
from tests.support.runs import assert_identical


def test_a_full_run_its_final_model_and_its_checkpoint_answer_as_generate_does(tmp_path, base, rows):
    check_a_run_answers_as_generate_does(tmp_path, base, rows)


@needs_shared_data
def test_smolvlm_answers_real_charts_as_generate_does(tmp_path):
    # Given a name, every load would ask the hub for each file that a model may have.
    folder = snapshot_download(
        "HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "*.txt", "*.safetensors"]
    )
    file = SHARED_DATA / "public/chartqa/test/test_human.json"
    small = {"do_image_splitting": False, "size": {"longest_edge": 512}}
    settings = {"student.model": folder, "student.processor": small, "data.train": str(file), "data.eval": str(file)}
    result = command("eval", tmp_path, settings | {"eval.limit": 2, "rollout.max_new_tokens": 8}).succeeded()
    predictions = read_rows(result.folder / "predictions.jsonl")
    assert len(predictions) == 2

    model = load_plain(folder, torch.float32)
    processor = AutoProcessor.from_pretrained(folder, **small)
    views = {example.id: example.student for example in read_examples(file)}
    for prediction in predictions:
        view = views[prediction["id"]]
        load_image(view.images[0]).save(tmp_path / "chart.png")
        inputs = chat_inputs(processor, view.messages[0].text, [tmp_path / "chart.png"])
        assert prediction["text"] == generated(model, processor, inputs, max_new_tokens=8)


def test_sampled_evaluations_of_named_sets_are_the_same_after_a_kill(tmp_path, resumable, rows):
    settings = resumable | two_sampled_sets(rows) | {"train.steps": 3, "train.zero_stage": 3, "train.eval_every": 2}
    whole = train(tmp_path / "whole", settings, ranks=2).succeeded()
    train_until(3, tmp_path, settings, ranks=2, number=signal.SIGKILL)
    resumed = train(tmp_path, settings, ranks=2).succeeded()
    assert_identical(resumed, whole)
