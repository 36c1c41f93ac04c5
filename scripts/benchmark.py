"""Times opsd, beside TRL where it can do the same work. It uses a GPU if there is one.

Run it from the checkout: python -m scripts.benchmark [WORKLOAD ...]. docs/performance.md has the figures.

  long                narrow random Qwen3 models: 4 prompts, 8 samples each, of up to 1,024 tokens
  llava-g8            LLaVA-OneVision's token geometry on narrow random models: an 800x557 image, 8 samples of 32 tokens
  llava-g1            the same with one sample
  qwen3-vl            llava-g8's sizes, image and samples, with Qwen3-VL's layers and token geometry
  qwen3.5             the same with Qwen3.5's
  smolvlm             the real SmolVLM-256M as its own teacher, with 4 samples. It is downloaded, and takes 13 tiles.
  one-tile            the same with image splitting off
  loss                the loss alone, at the real heads' sizes
  full-size           the real 0.5B and 7B shapes with random weights, in bfloat16: 8 samples of 128 tokens
  full-long           Qwen3-1.7B's shapes with random weights, in bfloat16: 32 prompts, 8 samples, up to 2,048 tokens
  full-decoding       the sampling of full-long, beside vLLM's, which `scripts/serve_vllm.sh --install` installs
  miniature           full-size at an eighth of the widths, with one layer and a small image, to rehearse it on a CPU
  miniature-long      the same for full-long
  miniature-decoding  the same for full-decoding, with the tests' vLLM
  plug-in             llava-g8 with the JSD of examples/jsd.py, beside the built-in one
  prompts             llava-g8 with ten times the prompts a step
  group               long's models: 64 samples of one prompt, beside 8 samples each of 8, all of 256 tokens
  lengths             long's models: memory with completions of 1,024 tokens and of 10,240
  long-run            memory over 500 steps
  sequence            memory with a long prompt divided between two CPU ranks

The default is the first eight on a CPU, and the three full ones on a GPU.
"""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

CPU_WORKLOADS = ("long", "llava-g8", "llava-g1", "qwen3-vl", "qwen3.5", "smolvlm", "one-tile", "text", "loss")
GPU_WORKLOADS = ("full-size", "full-long", "full-short", "full-decoding")
REHEARSALS = ("miniature", "miniature-long", "miniature-short", "miniature-decoding")
WORKLOADS = (
    *CPU_WORKLOADS,
    *GPU_WORKLOADS,
    *REHEARSALS,
    "plug-in",
    "prompts",
    "group",
    "lengths",
    "long-run",
    "sequence",
)


def measure(name: str, folder: Path, options: argparse.Namespace) -> Iterator[str]:
    from scripts.benchmarks import decoding, growth, loss, rows, workloads
    from scripts.benchmarks.measuring import apart
    from scripts.benchmarks.trainers import compare, compare_with_plugin

    workload = partial(workloads.Workload, zero_stage=options.zero_stage, backbone="plain" if options.plain else "auto")
    if name == "loss":
        return loss.compare_losses(options.steps)
    text = partial(workload, rows=rows.write_letters)
    if name == "text":
        questions = workload(*workloads.SMOLLM, prompts=32, samples=1, new_tokens=64, rows=rows.write_questions)
        return compare(questions, folder, options.steps)
    if name in ("long", "group", "lengths"):
        pair = apart(workloads.narrow_text_pair, folder)
        if name == "group":
            return growth.larger_group(text(*pair, new_tokens=256), folder, options.steps)
        if name == "lengths":
            return growth.longer_completions(text(*pair, samples=2), folder)
        return compare(text(*pair, prompts=4, new_tokens=1024, stops_early=True), folder, options.steps)
    if name.endswith(("-long", "-short", "-decoding")):
        is_full = name.startswith("full")
        pair = apart(workloads.qwen3_pair, folder, options.layers or (None if is_full else 1), 1 if is_full else 8)
        if name.endswith("-short"):
            short = text(*pair, prompts=256 if is_full else 8, samples=1, new_tokens=128 if is_full else 6)
            return compare(replace(short, dtype="bfloat16", trl_micro_batches=8), folder, options.steps)
        long = text(*pair, prompts=32 if is_full else 2, new_tokens=2048 if is_full else 6, stops_early=True)
        long = replace(long, dtype="bfloat16", trl_steps=2, trl_micro_batches=32 if is_full else 8)
        return (compare if name.endswith("long") else decoding.compare_with_vllm)(long, folder, options.steps)
    if name in ("smolvlm", "one-tile"):
        one_tile = {"do_image_splitting": False, "size": {"longest_edge": 512}} if name == "one-tile" else {}
        return compare(
            workload(workloads.SMOLVLM, workloads.SMOLVLM, samples=4, processor=one_tile), folder, options.steps
        )
    if name in ("full-size", "miniature"):
        small = {"samples": 2, "new_tokens": 16, "rows": partial(rows.write_charts, size=(200, 60))}
        layers, shrink, sizes = (None, 1, {"new_tokens": 128}) if name == "full-size" else (1, 8, small)
        pair = apart(workloads.full_size_pair, folder, options.layers or layers, shrink)
        # Without checkpointing, TRL's eight copies of the prompt would not leave room for the teacher in 80 GB.
        return compare(workload(*pair, dtype="bfloat16", trl_micro_batches=2, **sizes), folder, options.steps)
    if name in ("qwen3-vl", "qwen3.5"):
        model_type = name.replace("-", "_").replace(".", "_")
        return compare(workload(*apart(workloads.narrow_qwen_pair, folder, model_type)), folder, options.steps)
    narrow = workload(*apart(workloads.narrow_pair, folder), samples=1 if name == "llava-g1" else 8)
    if name == "plug-in":
        return compare_with_plugin(narrow, folder, options.steps)
    if name == "prompts":
        return growth.more_prompts(narrow, folder, options.steps, options.prompts)
    if name == "long-run":
        return growth.long_run(narrow, folder)
    return growth.divided_row(narrow, folder) if name == "sequence" else compare(narrow, folder, options.steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--zero-stage", type=int, help="opsd's. Without it, neither trainer uses DeepSpeed.")
    parser.add_argument("--plain", action="store_true", help="sends opsd down the plain path")
    parser.add_argument("--prompts", type=int, default=3, help="for prompts: the smaller number")
    parser.add_argument("--layers", type=int, help="for the full workloads: fewer layers, for a small machine")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"{unknown.pop()} is none of {', '.join(WORKLOADS)}")
    import torch

    on_gpu = torch.cuda.is_available()
    machine = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"torch {torch.__version__} on {machine}")
    for name in options.workloads or (GPU_WORKLOADS if on_gpu else CPU_WORKLOADS):
        print(f"\n{name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            for line in measure(name, Path(folder), options):
                print(f"  {line}", flush=True)


if __name__ == "__main__":
    main()
