"""The naive step: float64, one sample at a time, through plain transformers. It imports nothing from opsd."""

from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import silu, softplus
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from tests.support.files import read_rows


def load_plain(checkpoint, dtype=torch.float64):
    is_text = Path(checkpoint, "config.json").exists() and not hasattr(
        AutoConfig.from_pretrained(checkpoint), "vision_config"
    )
    loader = AutoModelForCausalLM if is_text else AutoModelForImageTextToText
    model = loader.from_pretrained(checkpoint, dtype=dtype, experts_implementation="eager", use_kernels=False).eval()
    for module in model.modules():
        if type(module).__name__.endswith("GatedDeltaNet") and dtype == torch.float64:
            module.forward = partial(gated_delta_net, module)
    return model


def gated_delta_net(net, hidden_states, **_):
    """Token by token from the definition. transformers computes this layer in float32, whatever the model's dtype."""
    (hidden,), heads = hidden_states, net.num_v_heads
    mixed = silu(net.conv1d(net.in_proj_qkv(hidden).T)[:, : len(hidden)].T)
    query, key, value = mixed.split([net.key_dim, net.key_dim, net.value_dim], dim=-1)
    query, key = (each.unflatten(1, (net.num_k_heads, -1)) for each in (query, key))
    query, key = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (query, key))
    query, key = (each.repeat_interleave(heads // net.num_k_heads, dim=1)[:, :, None] for each in (query, key))
    kept = (-net.A_log.exp() * softplus(net.in_proj_a(hidden) + net.dt_bias)).exp()[..., None, None]
    rate, value = net.in_proj_b(hidden).sigmoid()[..., None, None], value.unflatten(1, (heads, 1, -1))
    memory, outputs = hidden.new_zeros(heads, net.head_k_dim, net.head_v_dim), []
    for q, k, v, decay, beta in zip(query, key, value, kept, rate, strict=True):
        memory = memory * decay
        memory = memory + k.mT @ (beta * (v - k @ memory))
        outputs.append((q @ memory)[:, 0] / net.head_k_dim**0.5)
    output = torch.stack(outputs)
    normed = net.norm.weight * output / (output.square().mean(-1, keepdim=True) + net.norm.variance_epsilon).sqrt()
    return net.out_proj(normed.flatten(1) * silu(net.in_proj_z(hidden)))[None]


def all_frames(video):
    if isinstance(video, list):
        return np.stack([np.asarray(Image.open(path).convert("RGB")) for path in video])
    import av  # a GPU host need not have it

    with av.open(str(video)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def chat_inputs(processor, text, images, videos=(), fps=2):
    """`images` are paths or pictures. Every frame of each video is shown."""
    pictures = [each if isinstance(each, Image.Image) else Image.open(each).convert("RGB") for each in images]
    content = [{"type": "image", "image": picture} for picture in pictures]
    content += [{"type": "video", "video": all_frames(video)} for video in videos]
    content = [*content, {"type": "text", "text": text}] if hasattr(processor, "tokenizer") else text
    counts = [len(all_frames(video)) for video in videos]
    metadata = [{"total_num_frames": count, "fps": fps, "frames_indices": list(range(count))} for count in counts]
    return processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        **({"processor_kwargs": {"video_metadata": metadata, "do_sample_frames": False}} if videos else {}),
    )


def row_inputs(processor, row, folder, teacher=False):
    def field(name, default=None):
        return row.get(f"teacher_{name}" if teacher else name, row.get(name, default))

    videos = [[folder / f for f in each] if isinstance(each, list) else folder / each for each in field("videos", [])]
    return chat_inputs(processor, field("prompt"), [folder / name for name in field("images", [])], videos)


def completion_logits(model, inputs, completion):
    ids = torch.cat([inputs["input_ids"], torch.tensor([completion])], dim=1)
    media = {
        name: value.to(model.dtype) if name.startswith("pixel_values") else value
        for name, value in inputs.items()
        if name not in ("input_ids", "attention_mask")
    }
    for name in media.keys() & {"token_type_ids", "mm_token_type_ids"}:
        media[name] = torch.nn.functional.pad(media[name], (0, len(completion)))
    if (mask := media.get("cross_attention_mask")) is not None:
        media["cross_attention_mask"] = torch.cat([mask, *[mask[:, -1:]] * len(completion)], dim=1)
    model.base_model.rope_deltas = None  # Qwen-VL would number a text row from the offsets of the row before
    return model(input_ids=ids, **media).logits[0, -len(completion) - 1 : -1]


def dense_metrics(student_logits, teacher_logits, beta, temperature=1.0):
    """Each metric at each token, straight from its definition."""
    width = min(student_logits.shape[-1], teacher_logits.shape[-1])
    student = (student_logits[:, :width].double() / temperature).softmax(-1)
    teacher = (teacher_logits[:, :width].double() / temperature).softmax(-1)
    mixture = beta * teacher + (1 - beta) * student

    def kl(p, q):
        return (p * (p.log() - q.log())).sum(-1)

    forward, reverse = kl(teacher, student), kl(student, teacher)
    return {
        "loss": {0: forward, 1: reverse}.get(beta, beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)),
        "kl/forward": forward,
        "kl/reverse": reverse,
        "entropy/student": torch.special.entr(student).sum(-1),
        "entropy/teacher": torch.special.entr(teacher).sum(-1),
        "agreement/top1": (student.argmax(-1) == teacher.argmax(-1)).double(),
    }


def oracle_step(student_path, teacher_path, rows_path, rollouts, beta=0.5, temperature=1.0, student=None):
    """The step's mean metrics, and the loss's gradient for each of the student's weights."""
    student = student or load_plain(student_path)
    teacher = load_plain(teacher_path).requires_grad_(False)
    student_processor = AutoProcessor.from_pretrained(student_path)
    teacher_processor = AutoProcessor.from_pretrained(teacher_path)
    folder = Path(rows_path).parent
    rows = {row["id"]: row for row in read_rows(rows_path)}
    samples = []
    for row_id, row_rollouts in groupby(rollouts, key=lambda rollout: rollout["id"]):
        student_inputs = row_inputs(student_processor, rows[row_id], folder)
        teacher_inputs = row_inputs(teacher_processor, rows[row_id], folder, teacher=True)
        for rollout in row_rollouts:
            student_logits = completion_logits(student, student_inputs, rollout["completion_ids"])
            teacher_logits = completion_logits(teacher, teacher_inputs, rollout["completion_ids"])
            samples.append(dense_metrics(student_logits, teacher_logits, beta, temperature))
    return means_and_gradients(samples, student)


def means_and_gradients(samples, student):
    """Average the samples' `dense_metrics` over all of their tokens, and differentiate the loss."""
    means = {name: torch.cat([sample[name] for sample in samples]).mean() for name in samples[0]}
    means["loss"].backward()
    gradients = {
        name: torch.zeros_like(weight) if weight.grad is None else weight.grad
        for name, weight in student.named_parameters()
    }
    return {name: mean.item() for name, mean in means.items()}, gradients
