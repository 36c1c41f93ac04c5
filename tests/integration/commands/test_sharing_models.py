"""The model card of final/ and of an export, and the upload to a stand-in hub through the real client."""

import json
import shutil

import pytest
from huggingface_hub import ModelCard, constants
from transformers import AutoModelForCausalLM

from opsd.commands.export import export
from opsd.errors import UserError
from opsd.reporting import restore_logging_on_exit
from tests.support import checkpoints
from tests.support.cards import run_snippet
from tests.support.files import write_rows
from tests.support.ranks import train
from tests.support.stand_in_hub import COMMIT, Repository, stand_in_hub


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A LoRA run over a local base, which was evaluated at steps 0 and 2."""
    folder = tmp_path_factory.mktemp("shared")
    settings = {
        "student.model": checkpoints.text_model(folder / "small"),
        "student.lora": {"r": 2},
        "teacher.model": checkpoints.text_model(folder / "large", seed=1),
        "data.train": write_rows(folder / "rows.jsonl", [{"prompt": "One?"}, {"prompt": "Two?"}]),
        "data.eval": write_rows(folder / "held.jsonl", [{"prompt": "Three?", "answer": "3"}]),
        "rollout.max_new_tokens": 4,
        "train.steps": 2,
        "train.prompts_per_step": 2,
        "train.learning_rate": 0.05,
        "train.save_every": 1,
    }
    return train(folder, settings).succeeded().folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with stand_in_hub(monkeypatch, tmp_path / "home") as hub, restore_logging_on_exit():
        yield hub


def push(source, destination, name, **options):
    export(source, destination, **{"best": False, "merge_lora": True, "base_model": None} | options, push_to_hub=name)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_card_of_final_names_its_origins_and_loads_the_trained_weights(run, monkeypatch):
    text = (run / "final/README.md").read_text()
    assert ModelCard(text).data.library_name == "peft" and str(run.parent) not in text
    assert "Base model: `.../small`" in text and "Teacher: `.../large`" in text and "| Step 0 | Step 2 |" in text
    loaded = run_snippet(run / "final", monkeypatch)
    ids = loaded["output"]
    logits = loaded["model"](ids).logits
    assert logits.allclose(AutoModelForCausalLM.from_pretrained(run / "final")(ids).logits, atol=1e-5)
    assert not logits.allclose(AutoModelForCausalLM.from_pretrained(run.parent / "small")(ids).logits, atol=1e-2)


def test_an_exported_vision_models_card_loads_it_and_has_no_other_steps_scores(tmp_path, unbroken, monkeypatch):
    with restore_logging_on_exit():
        export(unbroken.folder / "checkpoints/step-000004", tmp_path / "out", False, False, None)
    card = ModelCard.load(tmp_path / "out/README.md")
    assert (card.data.library_name, card.data.pipeline_tag) == ("transformers", "image-text-to-text")
    assert "| Step 0 |\n" in card.text and "No scores are recorded for step 4." in card.text
    assert type(run_snippet(tmp_path / "out", monkeypatch)["model"]).__name__.startswith("LlavaOnevision")


@pytest.mark.parametrize("public", [False, True])
def test_the_hub_gets_the_written_folder_and_no_local_path(tmp_path, run, hub, public):
    push(run, tmp_path / "out", "tuned", public=public)
    assert hub.repositories == {"someone/tuned": Repository(not public, files_in(tmp_path / "out"))}
    files = hub.repositories["someone/tuned"].files
    assert "model.safetensors" in files and b'name = "someone/tuned"' in files["README.md"]
    assert not [name for name, content in files.items() if str(run.parent).encode() in content]


def test_an_adapter_goes_up_over_its_base_on_the_hub_and_replaces_a_whole_model(tmp_path, run, hub):
    cached = tmp_path / "home/hub/models--maker--small"
    shutil.copytree(run.parent / "small", cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(COMMIT)
    kept = {"LICENSE": b"Free.", "old/config.json": b"{}"}
    hub.repositories["someone/tuned"] = Repository(True, {"config.json": b"{}", "model.safetensors": b"old"} | kept)

    push(run, tmp_path / "out", "someone/tuned", merge_lora=False, base_model="maker/small")
    files = hub.repositories["someone/tuned"].files
    assert files == files_in(tmp_path / "out") | kept and "config.json" not in files
    assert json.loads(files["adapter_config.json"])["base_model_name_or_path"] == "maker/small"
    metadata = ModelCard(files["README.md"].decode()).data
    assert (metadata.base_model, metadata.base_model_relation) == ("maker/small", "adapter")
    assert not [name for name, content in files.items() if str(tmp_path.parent).encode() in content]


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("a/b/c", {}, "no name for a repository"),
        ("", {}, "no name for a repository"),
        ("open", {}, "is public. Add --public"),
        ("closed", {"public": True}, "is private"),
        ("other/new", {}, "403: You may not create"),
        ("other/closed", {}, "403: You may not write"),
        ("new", {"merge_lora": False}, "local folder .* --merge-lora"),
        ("new", {"base_model": "./gone"}, "no such folder"),
        (None, {"public": True}, "no effect without --push-to-hub"),
    ],
)
def test_a_mistake_changes_nothing_here_or_on_the_hub(tmp_path, run, hub, name, options, cause):
    def repositories():
        return {"someone/open": Repository(False), "someone/closed": Repository(True), "other/closed": Repository(True)}

    hub.repositories = repositories()
    with pytest.raises(UserError, match=cause):
        push(run, tmp_path / "out", name, **options)
    assert hub.repositories == repositories() and not (tmp_path / "out").exists()


def test_a_missing_login_a_wrong_token_and_offline_mode_are_found_first(tmp_path, run, hub, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(UserError, match="not logged in"):
        push(run, tmp_path / "out", "tuned")
    monkeypatch.setenv("HF_TOKEN", "made-up-and-expired")
    with pytest.raises(UserError, match="does not accept your token"):
        push(run, tmp_path / "out", "tuned")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"cannot be asked: .*offline"):
        push(run, tmp_path / "out", "tuned")
    assert not (tmp_path / "out").exists()


def test_a_failed_upload_keeps_the_folder_and_gives_the_command_that_tries_again(tmp_path, run, hub):
    hub.is_full = True
    with pytest.raises(UserError, match="Your storage is full") as failure:
        push(run, tmp_path / "my model", "tuned")
    assert str(failure.value).endswith(f"hf upload someone/tuned '{tmp_path}/my model' . --private")
    assert (tmp_path / "my model/model.safetensors").exists()
