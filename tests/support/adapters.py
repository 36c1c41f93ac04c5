"""PEFT adapters as other trainers leave them, and what plain PEFT makes of them."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.support.files import copy_checkpoint
from tests.support.oracle import load_plain


def write_adapter(base, folder, config=None, seed=0):
    """Write an adapter whose weights have all moved, so that leaving any of them out would show."""
    torch.manual_seed(seed)
    config = config or LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj", "v_proj", "down_proj"])
    adapted = get_peft_model(load_plain(base, torch.float32), config)
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.add_(0.1 * torch.randn_like(weight))
    adapted.save_pretrained(folder)
    return str(folder)


def load_adapted(base, adapter):
    return PeftModel.from_pretrained(load_plain(base, torch.float32), adapter).eval()


def write_merged(base, adapter, folder):
    """Write the whole model that PEFT's own merge gives, with the base's processor."""
    copy_checkpoint(base, folder)
    load_adapted(base, adapter).merge_and_unload().save_pretrained(folder)
    return str(folder)
