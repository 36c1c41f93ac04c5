import pytest

from opsd.commands.compare import compare
from opsd.config import hide_secrets
from opsd.reporting import write_report
from opsd.resuming.run_settings import changed_settings
from tests.support.comparisons import write_run
from tests.support.parts import make_config


def with_arguments(arguments):
    return {"reward.functions": {"name": "my:judge", "arguments": arguments}}


def places_of(secret):
    """Settings that each hold the secret in another way."""
    arguments = [
        *({name: secret} for name in ("api_key", "apiKey", "OPENAI_API_KEY", "token", "judge_key", "db_password")),
        {"aws_secret_access_key": secret},
        {"clients": [{"options": {"hf_token": secret}}]},
        {"auth": ["me", secret]},
        {"headers": {"Authorization": f"Basic {secret}", "X-Api-Key": secret}},
        {"address": f"postgres://me:{secret}@127.0.0.1/db"},
        {"endpoint": f"http://127.0.0.1/v1?mode=a&key={secret}"},
        {"note": f"Bearer {secret}"},
    ]
    return [
        *map(with_arguments, arguments),
        {"loss.token_weights": {"name": "my:weights", "arguments": {"api_key": secret}}},
        {"callbacks": {"name": "my:Notifier", "arguments": {"slack_token": secret}}},
        {"teachers.large.url": f"http://me:{secret}@127.0.0.1:8000"},
        {"eval.chat_template_kwargs.password": secret},
    ]


@pytest.mark.parametrize(("old", "new"), [*zip(places_of("made-up-1"), places_of("made-up-2"), strict=True)])
def test_a_secret_is_hidden_and_rotating_it_changes_no_setting(old, new):
    assert "made-up" in str(make_config(old).resolved())
    assert "made-up" not in str(hide_secrets(make_config(old).resolved()))
    assert changed_settings(make_config(old), make_config(new), ignored=()) == {}


def test_what_is_no_secret_is_shown():
    arguments = {"max_tokens": 5, "eos_token": "</s>", "answer_key": "gold", "key_column": "id", "per_token": True}
    arguments |= {"author": "me", "tokenizer": "a/b", "api_key": {"from_env": "KEY"}, "url": "http://127.0.0.1/a@b?n=1"}
    settings = make_config(with_arguments(arguments) | {"teachers.secret.model": "large"}).resolved()
    assert hide_secrets(settings) == settings


@pytest.mark.parametrize(
    "change", [{"max_tokens": 6}, {"marker_token": "Thus"}, {"url": "http://me:made-up-2@localhost"}]
)
def test_another_change_is_still_named_without_the_secret(change):
    arguments = {
        "api_key": "made-up-1",
        "max_tokens": 5,
        "marker_token": "Wait",
        "url": "http://me:made-up-1@127.0.0.1",
    }
    changed = arguments | {"api_key": "made-up-2"} | change
    changes = changed_settings(make_config(with_arguments(arguments)), make_config(with_arguments(changed)))
    assert list(changes) == ["reward.functions"] and "made-up" not in str(changes)


def test_a_key_can_move_into_a_variable():
    stored = make_config(with_arguments({"api_key": "made-up-1"}))
    assert changed_settings(stored, make_config(with_arguments({"api_key": {"from_env": "KEY"}}))) == {}


def test_the_pages_of_stored_runs_hold_no_secret(tmp_path, capsys):
    settings = {key: value for place in places_of("made-up-1") for key, value in place.items()}
    settings["data.answer_match"] = "my:judge"
    runs = [write_run(tmp_path / "a", {1: 1}), write_run(tmp_path / "b", {1: 1}, settings)]
    compare(runs, None, None, tmp_path / "page.html")
    for text in (capsys.readouterr().out, (tmp_path / "page.html").read_text(), write_report(runs).read_text()):
        assert "made-up" not in text and "(hidden)" in text
