"""The fallback chat template for a text model that has none, as is true of most base models."""

from typing import Any

from opsd.errors import UserError

# A reply begins after a line break, and not after a space, which a tokenizer would join to the reply's first word.
_TURNS = (
    "{% for message in messages %}"
    "{% if message['role'] == 'assistant' %}"
    "{{ 'Assistant:\\n' + message['content'] + eos_token + '\\n\\n' }}"
    "{% else %}"
    "{{ (message['role'] | capitalize) + ': ' + message['content'] + '\\n\\n' }}"
    "{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)


def plain_template(tokenizer: Any) -> str:
    """Return a Jinja chat template that prefixes each turn with its role, and ends each reply with the EOS token."""
    if tokenizer.eos_token is None:
        raise UserError("it has neither a chat template nor an EOS token, with which a plain one would end a reply")
    # Prompts are tokenized without special tokens, so the template must write a BOS that the tokenizer would add.
    adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
    if adds_bos:
        return "{{ bos_token }}" + _TURNS
    return _TURNS
