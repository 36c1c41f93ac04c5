"""Families that write with the published chat templates that TRL ships, and have one id for each byte."""

import re
from importlib.util import find_spec
from pathlib import Path

import transformers as hf

from opsd.holders import open_model
from tests.support.checkpoints import SPECIAL_TOKENS, byte_tokenizer

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
_CONTROL_TOKEN = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<｜[^<>]+｜>")  # noqa: RUF001 (DeepSeek's bars)


def published_template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def family_with(template, folder, **template_kwargs):
    """Open a text model, without weights, whose special tokens are those that `template` writes."""
    special_tokens = list(dict.fromkeys([*SPECIAL_TOKENS[:3], *_CONTROL_TOKEN.findall(template)]))
    tokenizer = byte_tokenizer(special_tokens, chat_template=template, bos_token="<|endoftext|>")
    tokenizer.save_pretrained(folder)
    hf.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=100_000).save_pretrained(folder)
    return open_model("student", str(folder), {}, template_kwargs=template_kwargs).family
