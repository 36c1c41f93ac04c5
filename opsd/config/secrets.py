"""Finds the secrets among settings, by their names and by their forms.

There are two questions. What *may* be a secret is hidden wherever settings are shown. Only what surely *is* a
credential may change unnoticed, since `marker_token: Wait` decides what a run learns.
"""

import re
from collections.abc import Callable
from typing import Any

from opsd.plugins import names_variable

HIDDEN = "(hidden)"

# The settings whose keys are keywords of someone else's code. Elsewhere a key names a teacher, a case or a column.
_KEYWORD_SETTINGS = ("arguments", "processor", "chat_template_kwargs", "defaults")

# These match a name's words, in lower case and joined by underscores.
_CREDENTIAL_NAME = re.compile(
    r"(^|_)(secrets?|passwords?|passwd|pwd|passphrase|credentials?|auth|authorization|bearer|cookies?|jwt"
    r"|(api|access|account|auth|bearer|hf|hub|license|private|refresh|secret|session|subscription)_?(keys?|token)"
    r"|api_?tokens)(_id|_value|_\d+)?$"
)
_DOUBTFUL_NAME = re.compile(r"(^|_)(keys?|token|pass|pat|sig|signature|headers?|dsn|connection_string|webhook(_url)?)$")
_HARMLESS_NAME = re.compile(
    r"(^|_)((bos|eos|pad|unk|sep|cls|mask|image|video|start|end|stop|special)_token"
    r"|(answer|column|input|output|prompt|label|sort|text)_keys?)$"
)

_URL_USER = re.compile(r"(?<=://)[^/\s]+(?=@)")
_URL_PARAMETER = re.compile(r"(?<=[?&;])([\w.-]+)=[^&;#\s]+")
_KNOWN_FORMS = re.compile(
    r"(?<=\bBearer )(?=\S*[\d_-])[\w.~+/=-]{8,}"
    r"|\b(sk-[\w-]{20,}|hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|AKIA[A-Z0-9]{16})"
)
_GENERATED = re.compile(r"(?=.*[\d-])[\w.~+/=:-]{8,}|[A-Za-z]{20,}")  # unlike a word, a column or a model's token


def hide_secrets(settings: Any) -> Any:
    """Return a copy of the settings that is fit to share."""
    return _replace(settings, _hide_argument, are_keywords=False)


def without_credentials(settings: Any) -> Any:
    """Return a copy of the settings that stays the same when a key is rotated, or moves into a variable."""
    return _replace(settings, _drop_credential, are_keywords=False)


def hide_url_credentials(text: str) -> str:
    """Return the text without the users, passwords and secret parameters of its URLs."""

    def hide(parameter: re.Match[str]) -> str:
        name = parameter[1]
        return f"{name}={HIDDEN}" if _is_credential(name) or _is_doubtful(name) else parameter[0]

    return _URL_PARAMETER.sub(hide, _URL_USER.sub(HIDDEN, text)) if "://" in text else text


def _replace(value: Any, replace_keyword: Callable[[str, Any], Any], are_keywords: bool) -> Any:
    if isinstance(value, str):
        return _KNOWN_FORMS.sub(HIDDEN, hide_url_credentials(value))
    if isinstance(value, list):
        return [_replace(item, replace_keyword, are_keywords) for item in value]
    if not isinstance(value, dict):
        return value
    replaced = {}
    for name, item in value.items():
        kept = replace_keyword(name, item) if are_keywords else item
        holds_keywords = are_keywords or name.rpartition(".")[2] in _KEYWORD_SETTINGS
        replaced[name] = _replace(kept, replace_keyword, holds_keywords)
    return replaced


def _hide_argument(name: str, value: Any) -> Any:
    if _is_credential(name):
        return _hide_all(value, (str, int, float))
    return _hide_all(value, (str,)) if _is_doubtful(name) else value


def _hide_all(value: Any, kinds: tuple[type, ...]) -> Any:
    if isinstance(value, list):
        return [_hide_all(item, kinds) for item in value]
    if isinstance(value, dict) and not names_variable(value):
        return {name: _hide_all(item, kinds) for name, item in value.items()}
    return HIDDEN if type(value) in kinds and value != "" else value


def _drop_credential(name: str, value: Any) -> Any:
    if _is_credential(name) and not isinstance(value, bool | None):
        return HIDDEN
    is_generated = isinstance(value, str) and _GENERATED.fullmatch(value)
    return HIDDEN if _is_doubtful(name) and (is_generated or names_variable(value)) else value


def _is_credential(name: str) -> bool:
    return _CREDENTIAL_NAME.search(_words(name)) is not None


def _is_doubtful(name: str) -> bool:
    words = _words(name)
    return _DOUBTFUL_NAME.search(words) is not None and _HARMLESS_NAME.search(words) is None


def _words(name: str) -> str:
    """Spell `X-Api-Key` and `apiKey` as Python would."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower()
