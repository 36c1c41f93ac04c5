"""Checks of the Triton kernels of decoding that need no GPU: in Triton's interpreter, and in its compiler.

The interpreter changes Triton for the rest of its process, so call the checks that use it through `run_function`.
"""

from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction

from opsd.config import RolloutSettings
from opsd.rollout import triton_draws
from opsd.rollout.native import triton_attention
from opsd.rollout.native.backends import agrees_with_torch
from opsd.rollout.native.runner import ModelRunner
from opsd.rollout.triton_draws import TritonDraws
from tests.support.draws import (
    DRAW_SETTINGS,
    assert_broken_rows_are_marked,
    assert_draws_as_the_naive_race_does,
    assert_triton_finds_the_nucleus,
)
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


def assert_interpreted_kernels_draw_as_the_naive_race_does(width):
    _interpret_kernels()
    triton_draws._TILE = 128  # so that a row takes several
    for settings in DRAW_SETTINGS:
        assert_draws_as_the_naive_race_does(TritonDraws, CPU, torch.float32, width, settings, rows=3)
    assert_broken_rows_are_marked(TritonDraws, CPU, torch.float32)


def assert_interpreted_kernel_finds_the_nucleus():
    _interpret_kernels()
    assert_triton_finds_the_nucleus(CPU, torch.float32, width=700)


def assert_kernels_compile_for_hopper(dtype, heads, key_heads, dim):
    sizes = {"HEADS": heads, "KEY_HEADS": key_heads, "PAGE": 64, "DIM": dim, "WIDTH": max(16, dim)}
    types = {"directory": "*i64", "layer": "i32", "scale": "fp32"}
    types |= dict.fromkeys(["query_stride", "key_stride", "value_stride"], "i32")
    for kernel in (triton_attention.store, triton_attention.attend, triton_attention.merge):
        ptx = _compile_for_hopper(kernel, sizes, types, f"*{dtype}")
        if kernel is triton_attention.attend and dtype == "bf16":
            assert "mma" in ptx, "tensor cores"
            assert "ld.global.v4" in ptx, "wide loads"
            assert "ld.global.b16" not in ptx, "no narrow ones"


def assert_draws_compile_for_hopper(dtype, has_floors):
    constants = {"BLOCK": 512, "BLOCKS": 8, "TILE": 4096}
    kernels = [triton_draws.weigh_blocks, triton_draws.race]
    if has_floors:
        kernels.append(triton_draws.find_nucleus)
    else:
        constants["floors"] = None
    types = {"logits": f"*{dtype}", "step": "i32", "width": "i32", "inverse_temperature": "fp32", "top_p": "fp32"}
    types |= dict.fromkeys(["keys", "positions", "tokens"], "*i64")
    for kernel in kernels:
        assert "ld.global.b16" not in _compile_for_hopper(kernel, constants, types, "*fp32"), "only wide loads"


def _compile_for_hopper(kernel, constants, types, other_type):
    """Return the kernel's PTX. Addresses, strides and widths are multiples of 16, as a real model's are."""
    constants = {name: value for name, value in constants.items() if name in kernel.arg_names}
    signature = {name: types.get(name, other_type) for name in kernel.arg_names} | dict.fromkeys(constants, "constexpr")
    alignments = {}
    for number, (name, kind) in enumerate(signature.items()):
        if kind.startswith("*") or name.endswith(("stride", "width")):
            alignments[(number,)] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(kernel, signature, constants, alignments)
    built = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_stages": 1})
    assert built.asm["cubin"]
    assert built.metadata.shared < 99 * 1024  # the least that a GPU since Ampere has
    return built.asm["ptx"]


def _interpreted_attention(page_size):
    _interpret_kernels()
    triton_attention._PROGRAMS = 6  # fewer than the pages, so that a program takes several
    return triton_attention.TritonPagedAttention(CPU, torch.float32, page_size)


def _interpret_kernels():
    """Send every Triton function to the interpreter.

    TRITON_INTERPRET would not do: Triton reads it as it decorates a function, and a forked rank has imported them.
    """

    def launch(kernel, *arguments, **named):
        return InterpretedFunction(kernel.fn).run(*arguments, **named)

    def call(function, *arguments, **named):
        return InterpretedFunction(function.fn)(*arguments, **named)

    triton.JITFunction.run = launch
    triton.JITFunction.__call__ = call
