"""Conversion of every known chat format (OpenAI, ShareGPT, Anthropic, Gemini and others) into one form.

A chat passes through these forms. Start with `read_chat` in `turns.py`.

1. An entry is one item of the chat in a data file. `entries.py` reads its role, whatever that is called.
2. Pieces are an entry's text, media, thoughts, tool calls and tool results, which `pieces.py` and `calls.py` read.
3. A native turn is a dictionary as transformers' chat templates take it. `turns.py` assembles these from the pieces.
4. A `Message` is the immutable form that the rest of opsd uses. `normal_form.py` converts turns to messages and back.

A thought is a model's reasoning before its reply; `thoughts.py` knows how each model marks one in text. `schemas.py`
reads the descriptions of tools, and `keys.py` has lookups that ignore how a key is spelled.
"""
