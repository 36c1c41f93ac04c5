"""The reply that `opsd chat` prints, and the one that plain transformers gives."""

import torch
from transformers import AutoProcessor, GenerationConfig

from opsd.commands.chat import chat
from opsd.config import load_config
from opsd.reporting import restore_logging_on_exit
from tests.support.oracle import chat_inputs, load_plain

TOKENS = 24


def printed_reply(capsys, model, prompt, images=(), settings=(), temperature=0.0):
    capsys.readouterr()
    config = load_config(None, [f"--student.model={model}", *settings], needs_run=False)
    with restore_logging_on_exit():
        chat(config, prompt, images, None, TOKENS, temperature)
    return capsys.readouterr().out


def greedy_reply(checkpoint, prompt, images=(), stop_ids=None, template_kwargs=None):
    """Generate without the checkpoint's sampling defaults, and without ids that stand for media or for no token."""
    model = load_plain(checkpoint, torch.float32)
    processor = AutoProcessor.from_pretrained(checkpoint)
    tokenizer = getattr(processor, "tokenizer", processor)
    if template_kwargs:
        chat = [{"role": "user", "content": prompt}]
        inputs = processor.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", **template_kwargs)
    else:
        inputs = chat_inputs(processor, prompt, images)
    media_ids = [getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video")]
    barred = [*filter(None, media_ids), *range(len(tokenizer), model.get_output_embeddings().out_features)]
    model.generation_config = GenerationConfig(eos_token_id=stop_ids or model.generation_config.eos_token_id)
    output = model.generate(**inputs, max_new_tokens=TOKENS, suppress_tokens=barred or None)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True) + "\n"
