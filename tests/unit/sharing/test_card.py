import json

import pytest
import yaml
from huggingface_hub import ModelCard as HubCard

from opsd.checkpoints import RunIdentity
from opsd.holders import open_model
from opsd.sharing import ModelCard
from tests.support import checkpoints
from tests.support.cards import code_blocks
from tests.support.files import write_rows
from tests.support.parts import make_config


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    return open_model("student", checkpoints.text_model(tmp_path_factory.mktemp("base")), {})


def card_of(pretrained, folder, settings=None, roles=("teacher",), step=20):
    config = make_config({"student.model": pretrained.name} | (settings or {}))
    identity = RunIdentity(
        settings=config.resolved(),
        fingerprints={f"{role}.chat_template": "digest" for role in ("student", *roles)},
        base_model=config.student.model,
        dtype="float32",
        wandb_id="id",
    )
    return ModelCard(identity, pretrained, step, folder).text(is_adapter=False)


def test_the_scores_are_those_of_the_start_and_of_the_written_step(pretrained, tmp_path):
    lines = [
        {"step": 0, "eval/accuracy": 0.25, "eval/teacher_accuracy": 0.75, "eval/divergence": 0.5, "eval/drift": 0.0},
        {"step": 20, "eval/accuracy": 0.5, "eval/divergence": 0.125, "eval/drift": 0.03},
        {"step": 40, "eval/accuracy": 0.99, "eval/divergence": 0.01, "eval/drift": 0.9},
    ]
    write_rows(tmp_path / "metrics.jsonl", lines)
    rows = [line.split("|") for line in card_of(pretrained, tmp_path).splitlines() if line.startswith("| `")]
    assert {row[1].strip(" `"): [cell.strip() for cell in row[3:5]] for row in rows} == {
        "eval/accuracy": ["25.0%", "50.0%"],
        "eval/teacher_accuracy": ["75.0%", ""],
        "eval/divergence": ["0.5", "0.125"],
        "eval/drift": ["0", "0.03"],
    }


def test_it_names_the_teachers_that_were_used_the_start_and_the_fork(pretrained, tmp_path):
    fork = {"run": "/home/ada/runs/first", "checkpoint": "/home/ada/runs/first/checkpoints/step-000010", "step": 10}
    (tmp_path / "fork.json").write_text(json.dumps(fork))
    settings = {"student.model": "/home/ada/runs/sft/final", "teachers.maths.model": "maker/large"}
    text = card_of(pretrained, tmp_path, settings, roles=("teachers.maths", "teachers.reference"))
    assert [line for line in text.splitlines() if line.startswith("- ") and ":" in line][1:] == [
        "- Started from: `.../sft/final`",
        "- Teacher `maths`: `maker/large`",
        "- Forked from: `.../first`, at step 10",
    ]


def test_it_holds_no_credential_address_or_local_path(pretrained, tmp_path):
    arguments = {"judge": "private-host:9", "login": ["private-word"], "pin": {"password": 4711}, "scale": 1.25}
    settings = {
        "output_dir": "/private/runs/mine",
        "student.processor": {"cache_dir": "/private cache/models"},
        "student.chat_template_kwargs": {"api_key": "private-key", "server": "10.1.2.3:8000"},
        "teacher.model": "~/private/large",
        "teacher.url": "http://private-host:8000",
        "teacher.prompt_template": "See /private/notes.txt and https://private-host/a?b=c. {{ prompt }}",
        "data.train": ["../private/a.jsonl", {"path": "/private/my data/b.jsonl", "media_root": "/private/media"}],
        "reward.functions": {"name": "rewards:judge", "arguments": arguments},
        "logging.project": "private-project",
    }
    text = card_of(pretrained, tmp_path, settings)
    assert not [word for word in ("private", "10.1.2.3", "4711", str(tmp_path.parent)) if word in text]
    assert HubCard(text).data.base_model is None
    shown = yaml.safe_load(code_blocks(text)["yaml"])
    assert shown["data"]["train"][0] == ".../a.jsonl" and shown["reward"]["functions"][0]["arguments"]["scale"] == 1.25


def test_a_users_text_stays_text(pretrained, tmp_path):
    template = "{{ prompt }} /no_think {0} and/or/not </a></b>\n```\n---\n# é <script>\n````python\n\x1b[2J\udc80"
    keywords = {"persona": "```\n'{x}\"", "not a name": 1}
    settings = {"teacher.prompt_template": template[:-1], "student.chat_template_kwargs": keywords}
    text = card_of(pretrained, tmp_path / f"`run`\n# {template[-1]}", settings)
    blocks = code_blocks(text.encode().decode())
    assert list(blocks) == ["python", "yaml"] and "\n# `` `run` # \\udc80 ``\n" in text
    assert yaml.safe_load(blocks["yaml"])["teacher"]["prompt_template"] == template[:-1]
    assert repr(keywords) in blocks["python"] and compile(blocks["python"], "card", "exec")


def test_a_fault_in_the_card_leaves_its_metadata(pretrained, tmp_path, caplog):
    (tmp_path / "fork.json").write_text("{")
    card = HubCard(card_of(pretrained, tmp_path))
    assert card.data.pipeline_tag == "text-generation" and not card.text
    assert "holds only its metadata" in caplog.text
