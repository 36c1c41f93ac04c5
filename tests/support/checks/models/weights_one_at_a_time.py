"""Compares weights that are read or written one at a time with transformers' own loader and saver."""

import torch
from safetensors.torch import load_file

from opsd.checkpoints import write_model
from opsd.distributed import OffloadedStore
from opsd.holders import open_model
from opsd.models import load_into, weights_fingerprint
from tests.support.families import BUILDERS
from tests.support.parts import CPU


def assert_loads_as_transformers_does(checkpoint, dtype=torch.float32):
    pretrained = open_model("teacher", checkpoint, {})
    expected = pretrained.load_model(dtype, CPU)
    store = OffloadedStore(CPU, [CPU])
    model, fingerprint = load_into(store, pretrained, dtype)
    assert any(weight in store and weight.isnan().all() for weight in model.parameters())
    found = {name: store.whole(weight) for name, weight in model.named_parameters()}
    torch.testing.assert_close(found, dict(expected.named_parameters()), rtol=0, atol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)
    assert fingerprint == weights_fingerprint(expected)
    assert model.generation_config.eos_token_id == expected.generation_config.eos_token_id
    assert model.config.tie_word_embeddings == expected.config.tie_word_embeddings


def assert_family_loads_and_saves_as_in_transformers(name, folder):
    build, _ = BUILDERS[name]
    checkpoint = build(folder / "model")
    assert_loads_as_transformers_does(checkpoint, torch.bfloat16)

    base = open_model("student", checkpoint, {})
    model = base.load_model(torch.float32, CPU)
    write_model(model, base, folder / "found", merge_lora=False)
    published = base.family.published_weights(model.state_dict())
    model.save_pretrained(folder / "expected", state_dict=published, save_original_format=published is None)
    found = load_file(folder / "found/model.safetensors")
    torch.testing.assert_close(found, load_file(folder / "expected/model.safetensors"), rtol=0, atol=0)
