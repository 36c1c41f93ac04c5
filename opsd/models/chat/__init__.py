"""Rendering prompts and `sft` targets with a model's chat template, and decoding the model's replies.

Chat templates differ in how they write thoughts, tools and tool calls, and nothing declares how. So this package
renders small trial chats to find out, and adapts each real chat to the result. Start at `prompts.py`.

- `template.py` calls the template and the tokenizer, and `plain_template.py` is the fallback for a model without one.
- `dialect.py` probes what a template supports, and `fitting.py` adapts a chat to that.
- `prompts.py` renders prompts, and `switch.py` detects whether a prompt turns thinking on or off.
- `targets.py` renders a demonstration as the completion that `sft` trains on.
- `replies.py` and `sampled_turns.py` decode samples, and find tool calls with `call_parsing.py` and `call_formats.py`.
- `joins.py` renders the observation between two turns of an episode, which `escaping.py` keeps free of tags.
"""
