import json
import re

import pytest

from opsd.config.loading import load_config
from opsd.errors import UserError

MINIMAL = "student: {model: m}\ndata: {train: t.jsonl}\n"


@pytest.fixture
def load(tmp_path):
    def read(text, *arguments, encoding="utf-8"):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        return load_config(str(tmp_path / "c.yaml"), arguments)

    return read


def test_defaults(load):
    settings = load(MINIMAL + "teacher:\nloss:\n").resolved()
    assert settings["student"] == {
        "model": "m",
        "revision": None,
        "chat_template_kwargs": {},
        "dtype": "auto",
        "quantization": None,
        "freeze": ["vision_tower"],
        "lora": None,
        "processor": {},
    }
    assert (settings["teacher"]["model"], settings["teacher"]["placement"]) == ("self", "auto")
    assert (settings["train"]["steps"], settings["train"]["max_tokens_per_micro_batch"]) == (100, None)
    assert (settings["train"]["zero_stage"], settings["loss"]["beta"]) == (2, 0.5)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_files_as_editors_save_them(load, encoding):
    config = load((MINIMAL + "train:\n  learning_rate: 1e-5  # für alle\n").replace("\n", "\r\n"), encoding=encoding)
    assert config.train.learning_rate == 1e-5


def test_an_exponent_is_a_number_also_where_no_type_is_declared(load):
    config = load(MINIMAL + "teacher: {processor: {a: 1e-5}}", "--student.processor.b", "2E3")
    assert (config.teacher.processor, config.student.processor) == ({"a": 1e-5}, {"b": 2000})


@pytest.mark.parametrize("given", ["a.csv", ["a", "b"], {"path": "a", "split": "x"}, [{"path": "a", "name": "n"}, "b"]])
def test_sources_are_written_back_as_they_were_given(load, given):
    assert (
        load(MINIMAL, "--data.train", given if isinstance(given, str) else json.dumps(given)).resolved()["data"][
            "train"
        ]
        == given
    )


def test_overrides(load):
    config = load(
        MINIMAL + "train: {steps: 5, max_tokens_per_micro_batch: 9}\n",
        *("--train.epochs", "2", "--train.gradient_accumulation_steps=3", "--train.learning_rate", "3e-4"),
        *("--student.lora.r", "4", "--student.freeze", "[]", "--student.lora.target_modules", "[q_proj]"),
        *("--teacher.prompt_template", "Hint: {{ hint }}", "--output_dir", "007", "--data.eval", "null"),
        *("--student.processor.size", "{longest_edge: 512}", "--teacher.processor", "{a: 1}", "--teacher.crop=alone"),
    )
    assert (config.train.steps, config.train.epochs, config.train.learning_rate) == (None, 2, 3e-4)
    assert (config.train.max_tokens_per_micro_batch, config.train.gradient_accumulation_steps) == (None, 3)
    assert (config.student.lora.r, config.student.lora.target_modules, config.student.freeze) == (4, ("q_proj",), ())
    assert (config.teacher.prompt_template, config.output_dir, config.data.eval) == ("Hint: {{ hint }}", "007", ())
    assert (config.student.processor, config.teacher.processor) == ({"size": {"longest_edge": 512}}, {"a": 1})


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("", [], "student.model is required.\ndata.train is required."),
        (MINIMAL + "train: {learning_rat: 1}", [], "Did you mean train.learning_rate?"),
        (MINIMAL + "trian: {steps: 1}", [], "Unknown setting trian. Did you mean train?"),
        (MINIMAL + "train: {beta: 1}", [], "Did you mean loss.beta?"),
        (MINIMAL + "train.steps: 1", [], "train.steps: write it as nested keys"),
        (MINIMAL + "seed: 1\nseed: 2", [], "line 4: not valid YAML: seed is set twice"),
        (MINIMAL + "train: [", [], "not valid YAML"),
        (MINIMAL + "train: 5", [], "train should hold `key: value` settings (got 5)"),
        ("- a", [], "not a list"),
        (MINIMAL + "train: {steps: 1, epochs: 1}", [], "train.steps or train.epochs, not both"),
        (MINIMAL, ["--loss.beta", "1.5"], "loss.beta should be less than or equal to 1 (got 1.5)"),
        (MINIMAL, ["--train.learning_rate", ".nan"], "train.learning_rate should be a finite number"),
        (MINIMAL, ["--train.steps", "yes"], "train.steps should be a number"),
        (MINIMAL, ["--student.freeze", "[tower]"], "'vision_tower' or 'projector'"),
        (MINIMAL, ["--student.lora.rank", "4"], "Did you mean student.lora.r?"),
        (MINIMAL, ["--teacher.placement", "gpu"], "teacher.placement should be auto"),
        (MINIMAL, ["--teacher.bbox_scale", "1"], "no effect without teacher.crop"),
        (MINIMAL, ["--rollout.min_new_tokens", "300"], "rollout.min_new_tokens (300) is above"),
        (MINIMAL, ["--train.zero_stage", "0", "--train.offload_optimizer", "true"], "needs train.zero_stage"),
        (MINIMAL + "Train: {steps: 1}", [], "Did you mean train?"),
        pytest.param(MINIMAL + "a: " + "[\n" * 5000, [], "nested too deeply", id="too deep"),
        (MINIMAL + "a: &a [*a, *a]", [], "nested too deeply"),
        pytest.param(MINIMAL + "#" * 10**6, [], "larger than a config's limit", id="too large"),
        (MINIMAL, ["--data.train", "[{path: a, weight: 1}, b]"], "give every source a weight, or none"),
        (MINIMAL, ["--data.train", "[x/a.json, y/a.json]"], "two sources called a; give each a name"),
        (MINIMAL, ["--data.train", "{path: a, wieght: 1}"], "Did you mean data.train.weight?"),
        (MINIMAL, ["--data.eval", "{path: a, weight: 1}"], "data.eval takes no weights"),
        (MINIMAL, ["--data.eval", "a", "--data.eval_fraction", "0.1"], "not both"),
        (MINIMAL, ["--data.max_frames", "2000"], "data.max_frames should be less than or equal to 1024"),
        (MINIMAL, ["--teacher.resolution", "student"], "no effect without data.image_token_budgets"),
        (MINIMAL, ["--train.steps"], "--train.steps needs a value"),
        (MINIMAL, ["train.steps=3"], "Unexpected argument"),
    ],
)
def test_mistakes_name_the_key(load, text, arguments, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(text, *arguments)


def test_a_file_in_the_working_directory_comes_before_a_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "SmolVLM" in load_config("opsd.yaml").student.model
    (tmp_path / "opsd.yaml").write_text(MINIMAL)
    assert load_config("opsd.yaml").student.model == "m"
    with pytest.raises(UserError, match=r"no such file. The built-in recipes are .*opsd\.yaml"):
        load_config("elsewhere/opsd.yaml")


def test_a_tilde_in_output_dir_is_the_home_folder(load, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    assert load(MINIMAL + "output_dir: ~/runs").output_dir == "/home/someone/runs"


def test_held_out_rows_on_the_command_line_replace_the_files_other_kind():
    assert load_config("opsd.yaml", ["--data.eval_fraction", "0.1"]).data.eval == ()
    assert load_config("starter.yaml", ["--data.eval", "a.jsonl"]).data.eval_fraction is None
    assert load_config("starter.yaml", ["--data.eval", "null"]).data.eval_fraction == 0.2


def test_chained_merges_load_and_each_link_overrides_the_last(tmp_path):
    chain = "teachers:\n  a: &a {model: ema, ema_rate: 0.1}\n  b: &b {<<: *a, ema_rate: 0.2}\nteacher: {<<: *b}\n"
    (tmp_path / "c.yaml").write_text(MINIMAL + chain)
    config = load_config(str(tmp_path / "c.yaml"))
    assert (config.teachers["a"].ema_rate, config.teachers["b"].ema_rate) == (0.1, 0.2)
    assert (config.teacher.model, config.teacher.ema_rate) == ("ema", 0.2)


def test_a_merged_mapping_hides_no_repeated_key(tmp_path):
    (tmp_path / "c.yaml").write_text(MINIMAL + "teacher: {<<: {ema_rate: 0.1, ema_rate: 0.2}}")
    with pytest.raises(UserError, match="ema_rate is set twice"):
        load_config(str(tmp_path / "c.yaml"))
