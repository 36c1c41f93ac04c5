"""Checks of what a run logs and of the model that it exports."""

import torch
from transformers import AutoProcessor

from tests.support.files import copy_checkpoint, edited_json, edited_weights, key_ending, write_picture, write_rows
from tests.support.oracle import load_plain
from tests.support.ranks import train


def assert_nothing_to_learn(folder, base, beta):
    """Check that a student that is its own teacher, with the same prompt, gets no loss and a warning."""
    row = {"prompt": "Hm?", "images": [write_picture(folder / "picture.png", 80, 56)]}
    settings = {"teacher.model": "self", "data.train": write_rows(folder / "same.jsonl", [row]), "loss.beta": beta}
    result = train(folder, base | settings).succeeded()
    assert "nothing to learn" in result.output
    assert result.steps[0]["loss"] == 0
    assert result.steps[0]["grad_norm"] == 0
    # The one row fills all seven places of the step, and each place has samples of its own.
    assert len({tuple(rollout["completion_ids"]) for rollout in result.rollouts}) > 15


def assert_head_survives(folder, base, has_own_head, stage):
    """Check that two ranks train and export the head of a student whose two flags for tying disagree."""
    start = copy_checkpoint(base["student.model"], folder / "start")
    with edited_json(f"{start}/config.json") as config:
        config["tie_word_embeddings"] = False
        config["text_config"]["tie_word_embeddings"] = True
    with edited_weights(start) as weights:
        head = weights[key_ending(weights, "embed_tokens.weight")]
        if has_own_head:
            head = head.flip(0)
            weights["lm_head.weight"] = head
    settings = {
        "student.model": start,
        "train.zero_stage": stage,
        "train.learning_rate": 1e-4,
        "train.prompts_per_step": 2,
    }
    final = load_plain(train(folder, base | settings, 2).succeeded().folder / "final", torch.float32)
    assert 0 < (final.lm_head.weight - head).abs().max() < 2e-4
    assert (final.lm_head.weight is final.get_input_embeddings().weight) != has_own_head


def assert_final_model_generates(final_model, initial_model):
    """Check that plain transformers generates from an exported model, and that training has changed its logits."""
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hm?"}]}]
    inputs = AutoProcessor.from_pretrained(final_model).apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt"
    )
    model = load_plain(final_model)
    assert model.generate(**inputs, max_new_tokens=2, min_new_tokens=2).shape[1] == inputs["input_ids"].shape[1] + 2
    assert not torch.allclose(model(**inputs).logits, load_plain(initial_model)(**inputs).logits, atol=1e-3)
