"""The text starter on the example files, with tiny models in place of its own."""

from tests.support import checkpoints
from tests.support.files import REPOSITORY, read_rows
from tests.support.ranks import run_ranks

EXAMPLES = REPOSITORY / "examples/why"


def test_the_text_starter_needs_only_prompts(tmp_path):
    settings = {
        "student.model": checkpoints.text_model(tmp_path / "student"),
        "teacher.model": checkpoints.text_model(tmp_path / "teacher", seed=1),
        "data.train": EXAMPLES / "prompts.jsonl",
        "eval.retain": EXAMPLES / "retain.jsonl",
        "output_dir": tmp_path / "run",
        "logging.wandb": "disabled",
        "rollout.max_new_tokens": 4,
        "train.steps": 3,
    }
    flags = [f"--{key}={value}" for key, value in settings.items()]
    result = run_ranks(tmp_path, ["train", "--config", "text_starter.yaml", *flags]).succeeded()
    before, after = result.evaluations
    assert "Holding out 30 of 150" in result.output
    assert after["eval/divergence"] < before["eval/divergence"]
    card = (result.folder / "final/README.md").read_text()
    assert f"| {before['eval/divergence']:.4g} | {after['eval/divergence']:.4g} |" in card


def test_the_example_files_share_no_prompt():
    prompts = [row["prompt"] for name in ("prompts", "retain") for row in read_rows(EXAMPLES / f"{name}.jsonl")]
    prompts += [row["messages"][0]["content"] for row in read_rows(EXAMPLES / "demonstrations.jsonl")]
    assert len(set(prompts)) == len(prompts) == 150 + 16 + 40
