"""Checks of the Triton kernels of decoding that need no GPU: in Triton's interpreter, and in its compiler.

The interpreter changes Triton for the rest of its process, so call the checks that use it through `run_function`.
"""

from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction

from opsd.config import RolloutSettings
from opsd.rollout.native import triton_attention
from opsd.rollout.native.backends import agrees_with_torch
from opsd.rollout.native.runner import ModelRunner
from tests.support.graphs import CountedGraphs
from tests.support.paging import assert_attends_as_a_list_does
from tests.support.parts import CPU, make_groups, make_models


def assert_interpreted_kernels_attend_as_a_list_does(shape, rounds, page_size=16):
    attention = _interpreted_attention(page_size)
    assert_attends_as_a_list_does(attention, shape, CPU, torch.float32, rounds, padding=1)


def assert_one_recording_serves_two_rollouts(checkpoint, rows):
    """Each rollout has a pool of its own, which the recorded kernels must find."""
    attention = _interpreted_attention(page_size=16)
    models = make_models(checkpoint)
    plain = models.rollout_engine
    assert agrees_with_torch(attention, plain.backbone)

    graphs = CountedGraphs(CPU)
    recorded = replace(plain, burst=2)
    vars(recorded)["runner"] = ModelRunner(plain.backbone, attention, graphs)
    prompts = [group.student for group in make_groups(models, rows)]
    settings = RolloutSettings(max_new_tokens=4, min_new_tokens=4)
    for batch in (prompts[:1], prompts[1:3]):
        seeds = [[0, 1]] * len(batch)
        assert recorded.sample(batch, seeds, settings) == plain.sample(batch, seeds, settings)
    assert (graphs.recordings, graphs.replays) == (1, 5)


def assert_kernels_compile_for_hopper(dtype, heads, key_heads, dim):
    sizes = {"HEADS": heads, "KEY_HEADS": key_heads, "PAGE": 64, "DIM": dim, "WIDTH": max(16, dim)}
    types = {"directory": "*i64", "layer": "i32", "scale": "fp32"} | dict.fromkeys(sizes, "constexpr")
    for kernel in (triton_attention.store, triton_attention.attend, triton_attention.merge):
        signature = {name: types.get(name, f"*{dtype}") for name in kernel.arg_names}
        constants = {name: size for name, size in sizes.items() if name in signature}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        built = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_stages": 1})
        assert built.asm["cubin"]
        assert built.metadata.shared < 99 * 1024  # the least that a GPU since Ampere has
        if kernel is triton_attention.attend and dtype == "bf16":
            assert "mma" in built.asm["ptx"], "tensor cores"
            assert "ld.global.v4" in built.asm["ptx"], "wide loads"


def _interpreted_attention(page_size):
    """Send every Triton function to the interpreter, and return the attention that launches the kernels.

    TRITON_INTERPRET would not do: Triton reads it as it decorates a function, and a forked rank has imported them.
    """

    def launch(kernel, *arguments, **named):
        return InterpretedFunction(kernel.fn).run(*arguments, **named)

    def call(function, *arguments, **named):
        return InterpretedFunction(function.fn)(*arguments, **named)

    triton.JITFunction.run = launch
    triton.JITFunction.__call__ = call
    triton_attention._PROGRAMS = 6  # fewer than the pages, so that a program takes several
    return triton_attention.TritonPagedAttention(CPU, torch.float32, page_size)
