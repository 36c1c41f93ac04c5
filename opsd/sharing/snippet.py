"""The Python code with which a model card loads its model and gets a reply."""

import json
from collections.abc import Mapping
from typing import Any

from opsd.checkpoints import RunIdentity
from opsd.models import Family

_QUESTION = "What can you do?"


def loading_snippet(
    family: Family,
    is_adapter: bool,
    repository: str | None,
    template_kwargs: Mapping[str, Any],
    run: RunIdentity,
) -> str:
    """Return the Python code with which a model card loads its model and prints one greedy reply.

    The code runs as it stands: anywhere if the model is in a hub `repository`, and otherwise in the model's folder.
    """
    model_class = family.model_class.__name__
    is_multimodal = bool(family.modalities)
    processor_class = "AutoProcessor" if is_multimodal else "AutoTokenizer"
    processor = "processor" if is_multimodal else "tokenizer"
    content = [{"type": "text", "text": _QUESTION}] if is_multimodal else _QUESTION
    messages = [{"role": "user", "content": content}]
    template_options = f"    **{dict(template_kwargs)!r},\n" if template_kwargs else ""
    # transformers takes an adapter's stop tokens from its base, which may not list them all.
    eos_option = f", eos_token_id={sorted(run.stop_ids)}" if is_adapter and run.stop_ids else ""

    lines = ["from peft import PeftConfig, PeftModel"] if is_adapter else []
    lines += [f"from transformers import {model_class}, {processor_class}", ""]
    lines += [f'name = "{repository}"' if repository else 'name = "."  # this folder']
    if is_adapter:
        lines += [
            "adapter = PeftConfig.from_pretrained(name)",
            f"base = {model_class}.from_pretrained(",
            f'    adapter.base_model_name_or_path, revision=adapter.revision, dtype="{run.dtype}"',
            ")",
            "model = PeftModel.from_pretrained(base, name)",
        ]
    else:
        lines += [f"model = {model_class}.from_pretrained(name)"]
    lines += [
        f"{processor} = {processor_class}.from_pretrained(name)",
        "",
        f"inputs = {processor}.apply_chat_template(",
        f"    {json.dumps(messages)},",
        "    add_generation_prompt=True,",
        "    tokenize=True,",
        "    return_dict=True,",
        '    return_tensors="pt",',
        f"{template_options})",
        f"output = model.generate(**inputs, max_new_tokens=64, do_sample=False{eos_option})",
        f'print({processor}.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]
    return "\n".join(lines)
