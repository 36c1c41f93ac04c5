"""What an unknown setting is told."""

import dataclasses

import pytest

from opsd.config import load_config
from opsd.config.keys import FIELDS
from opsd.config.other_trainers import counterparts, counterparts_by_key
from opsd.errors import UserError, did_you_mean


def refusal(*arguments, config="opsd.yaml"):
    with pytest.raises(UserError) as error:
        load_config(str(config), arguments)
    return str(error.value)


@pytest.mark.parametrize(
    ("key", "ours"),
    [
        ("train.learningrate", "train.learning_rate"),
        ("train.warmup", "train.warmup_steps"),
        ("train.samples_per_promt", "rollout.samples_per_prompt"),
        ("train.temperature", "rollout.temperature or loss.temperature or eval.temperature"),
        ("train.lr", "train.learning_rate"),
        ("train.batch_size", "train.prompts_per_step"),
        ("train.max_steps", "train.steps"),
        ("train.num_generations", "rollout.samples_per_prompt"),
        ("rollout.n", "rollout.samples_per_prompt"),
        ("student.path", "student.model"),
        ("teacher.model_name_or_path", "teacher.model"),
    ],
)
def test_a_near_name_or_another_trainers(key, ours):
    assert refusal(f"--{key}", "1").startswith(f"Unknown setting {key}. Did you mean {ours}?")


@pytest.mark.parametrize("key", ["banana", "train.banana", "student.name", "teacher.path", "loss.entropy", "data.test"])
def test_a_far_name_gets_no_guess(key):
    assert refusal(f"--{key}", "1") == f"Unknown setting {key}. docs/settings.md lists them all."


def test_nor_does_a_far_column_or_hook():
    assert did_you_mean("caption", ["question", "image"]) == "" and "Tipp" in did_you_mean("tip", ["Tipp"])


def test_each_key_of_the_table_names_its_counterpart():
    assert {each.opsd_key for each in counterparts()} - {None} <= FIELDS.keys()
    assert all(each.opsd_key or each.note for each in counterparts())
    for each in counterparts():
        for key in {key for keys in each.keys_by_trainer.values() for key in keys} - FIELDS.keys():
            message = refusal(f"--{key}", "1")
            assert message.endswith(each.note) and (f"Did you mean {each.opsd_key}?" in message) == bool(
                each.opsd_key
            ), key


def test_a_pasted_command_or_config_is_translated_whole(tmp_path):
    flags = refusal("--use_vllm", "--lora_target_modules", "model", "q_proj", "--max_steps=3", "--seed", "1")
    hydra = refusal("data.train_files=a", "+trainer.total_epochs=2")
    (path := tmp_path / "verl.yaml").write_text(
        "student: {model: m}\ndata: {train: a, val_files: b}\nactor_rollout_ref: {rollout: {n: 8, mode: async}}"
    )
    named = [[line.split()[2] for line in each.splitlines()] for each in (flags, hydra, refusal(config=path))]
    assert named == [
        ["use_vllm.", "lora_target_modules.", "max_steps."],
        ["data.train_files.", "trainer.total_epochs."],
        ["data.val_files.", "actor_rollout_ref.rollout.n.", "actor_rollout_ref.rollout.mode."],
    ]


@pytest.mark.filterwarnings("ignore")
def test_trl_has_the_keys_that_the_table_gives_it():
    import trl
    from trl.experimental import gkd, gold, sdpo

    kinds = (trl.GRPOConfig, trl.DistillationConfig, trl.ModelConfig, trl.ScriptArguments)
    known = {
        each.name
        for kind in (*kinds, gkd.GKDConfig, gold.GOLDConfig, sdpo.SDPOConfig)
        for each in dataclasses.fields(kind)
    }
    listed = {key for key, each in counterparts_by_key().items() if key in each.keys_by_trainer["TRL"]}
    assert listed - known == {"reward_funcs", "tools", "environment_factory"}  # the trainer's own arguments
