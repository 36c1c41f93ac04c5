"""Detection of secrets in the settings, by their names and by the form of their values.

There are two levels. `hide_secrets` hides whatever may be a secret, wherever settings are shown. `without_credentials`
masks only what is certainly a credential, before settings are compared: a new API key is no change to a run, but an
argument such as `marker_token: Wait` decides what the run learns.
"""

import re
from collections.abc import Callable
from typing import Any

from opsd.plugins import is_env_reference

HIDDEN = "(hidden)"

# The settings whose keys are keyword arguments for other code, and can therefore name a secret. Elsewhere a key that
# the user chose names a teacher, a reward case or a column.
_KEYWORD_SETTINGS = ("arguments", "processor", "chat_template_kwargs", "defaults")

# These three match a name in snake case.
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
# Bearer tokens, and the keys of OpenAI, Hugging Face, GitHub and AWS.
_KNOWN_FORMS = re.compile(
    r"(?<=\bBearer )(?=\S*[\d_-])[\w.~+/=-]{8,}"
    r"|\b(sk-[\w-]{20,}|hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|AKIA[A-Z0-9]{16})"
)
# Text that looks machine-generated, unlike a word, a column's name or a model's token.
_GENERATED = re.compile(r"(?=.*[\d-])[\w.~+/=:-]{8,}|[A-Za-z]{20,}")


def hide_secrets(settings: Any) -> Any:
    """Return a copy of nested settings that is safe to show, with everything that may be a secret hidden."""
    return _redact(settings, _hide_possible_secret, are_keywords=False)


def without_credentials(settings: Any) -> Any:
    """Return a copy of nested settings for comparison, with only the certain credentials masked.

    The copy stays the same when an API key is rotated, or is moved into an environment variable.
    """
    return _redact(settings, _mask_credential, are_keywords=False)


def hide_url_credentials(text: str) -> str:
    """Return `text` with the user names, passwords and secret query parameters of its URLs hidden."""

    def hide_if_secret(parameter: re.Match[str]) -> str:
        """Return a URL's `name=value` parameter, with the value hidden if the name suggests a secret."""
        name = parameter[1]
        if _is_credential(name) or _is_doubtful(name):
            return f"{name}={HIDDEN}"
        return parameter[0]

    if "://" not in text:
        return text
    text = _URL_USER.sub(HIDDEN, text)
    return _URL_PARAMETER.sub(hide_if_secret, text)


def _redact(value: Any, redact_keyword: Callable[[str, Any], Any], are_keywords: bool) -> Any:
    """Return a copy of nested settings with secrets hidden.

    Every string loses its URL credentials and any API key of a well-known form.

    Args:
        redact_keyword: Takes a keyword argument's name and value, and returns the value to keep.
        are_keywords: Whether `value` lies inside a setting of keyword arguments, such as a plug-in's `arguments`.
    """
    if isinstance(value, str):
        return _KNOWN_FORMS.sub(HIDDEN, hide_url_credentials(value))
    if isinstance(value, list):
        return [_redact(item, redact_keyword, are_keywords) for item in value]
    if not isinstance(value, dict):
        return value

    redacted = {}
    for name, item in value.items():
        if are_keywords:
            item = redact_keyword(name, item)
        has_keywords = are_keywords or name.rpartition(".")[2] in _KEYWORD_SETTINGS
        redacted[name] = _redact(item, redact_keyword, has_keywords)
    return redacted


def _hide_possible_secret(name: str, value: Any) -> Any:
    """Return a keyword argument's value, hidden if its name suggests a secret.

    A credential's name, such as `password`, hides strings and numbers. A doubtful one, such as `key`, hides strings.
    """
    if _is_credential(name):
        return _hide_leaves(value, (str, int, float))
    if _is_doubtful(name):
        return _hide_leaves(value, (str,))
    return value


def _hide_leaves(value: Any, hidden_types: tuple[type, ...]) -> Any:
    """Return a copy of nested data in which each leaf of exactly one of `hidden_types` is hidden.

    Empty strings and references to environment variables reveal nothing, so they stay.
    """
    if isinstance(value, list):
        return [_hide_leaves(item, hidden_types) for item in value]
    if isinstance(value, dict) and not is_env_reference(value):
        return {name: _hide_leaves(item, hidden_types) for name, item in value.items()}
    if type(value) in hidden_types and value != "":
        return HIDDEN
    return value


def _mask_credential(name: str, value: Any) -> Any:
    """Return `HIDDEN` if a keyword argument is certainly a credential, and its value otherwise.

    A doubtful name, such as `token`, counts only if the value looks generated or refers to an environment variable.
    """
    if _is_credential(name) and not isinstance(value, bool | None):
        return HIDDEN
    looks_generated = isinstance(value, str) and _GENERATED.fullmatch(value)
    if _is_doubtful(name) and (looks_generated or is_env_reference(value)):
        return HIDDEN
    return value


def _is_credential(name: str) -> bool:
    """Return whether `name` certainly names a credential, as `api_key` and `password` do."""
    return _CREDENTIAL_NAME.search(_to_snake_case(name)) is not None


def _is_doubtful(name: str) -> bool:
    """Return whether `name` may name a secret, as `token` and `key` do, but `eos_token` and `sort_key` do not."""
    snake_name = _to_snake_case(name)
    return _DOUBTFUL_NAME.search(snake_name) is not None and _HARMLESS_NAME.search(snake_name) is None


def _to_snake_case(name: str) -> str:
    """Convert a name to snake case: `X-Api-Key` becomes `x_api_key`, and `apiKey` becomes `api_key`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower()
