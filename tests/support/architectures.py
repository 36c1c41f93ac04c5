"""Tiny random checkpoints of architectures that opsd has no code for."""

from functools import partial

import torch
import transformers as hf
from tokenizers import processors

from tests.support.checkpoints import (
    EOS,
    IMAGE,
    PAD,
    SPECIAL_TOKENS,
    TEXT_TEMPLATE,
    byte_tokenizer,
    save,
    template_with,
    text_config,
    vision_config,
)

_SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 1}

# By model_type: what it needs besides the common sizes.
TEXT = {
    "gemma2": _SLIDING | {"head_dim": 8, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.3},
    "phi": {},  # its head has a bias
    "phi3": {},
    "gpt2": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32, "dropout": 0.5},  # its layers apply the dropout themselves
    "olmo2": {},
    "minimax": _MIXTURE | {"head_dim": 8},  # its cache cannot branch
    "mixtral": _MIXTURE,
    "gpt_oss": _SLIDING | _MIXTURE | {"head_dim": 8},
    "deepseek_v3": _LATENT | _ROUTED | {"num_key_value_heads": 4, "n_group": 1, "topk_group": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
}


def text(folder, model_type, *, seed=0, stop_ids=(EOS,), **changes):
    settings = text_config(model_type, 32, 272, 2, 2, 0.15, 4096) | TEXT.get(model_type, {}) | changes
    torch.manual_seed(seed)
    model = _stirred(hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**settings)))
    return save(folder, model, byte_tokenizer(SPECIAL_TOKENS[:3], chat_template=TEXT_TEMPLATE), stop_ids)


def _stirred(model):
    """Biases and gates start at zero, where they would hide a fault."""
    for weight in model.parameters():
        if not weight.any():
            torch.nn.init.normal_(weight, std=0.15)
    return model


def _text(model_type, **changes):
    return text_config(model_type, 32, 272, 2, 2, 0.15, 4096) | changes


def _tokenizer(*tokens, **named):
    """The first of its own tokens has the id `IMAGE`."""
    return byte_tokenizer([*SPECIAL_TOKENS[:3], *tokens], **named)


def _clip():
    return vision_config(16, 2, 28, 7) | {"model_type": "clip_vision_model"}


def _siglip():
    return vision_config(16, 2, 28, 7) | {"model_type": "siglip_vision_model", "vision_use_head": False}


def _llava_next():
    """As in the published one, the tokenizer adds a BOS that the template leaves out."""
    tiles = {"image_grid_pinpoints": [[28, 56], [56, 28], [56, 56]]}
    config = hf.LlavaNextConfig(text_config=_text("llama"), vision_config=_clip(), image_token_index=IMAGE, **tiles)
    tokenizer = _tokenizer("<image>", "<s>", bos_token="<s>")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 260)])
    images = hf.LlavaNextImageProcessor(size={"shortest_edge": 28}, crop_size={"height": 28, "width": 28}, **tiles)
    template = template_with("<image>", "")
    return config, hf.LlavaNextProcessor(images, tokenizer, 7, "default", template, num_additional_image_tokens=1)


def _mistral3():
    vision = vision_config(16, 2, 84, 7) | {"model_type": "pixtral", "head_dim": 8}
    config = hf.Mistral3Config(text_config=_text("mistral", sliding_window=None), vision_config=vision)
    config.image_token_index = IMAGE
    images = hf.PixtralImageProcessor(size={"longest_edge": 84}, patch_size=7)
    tokenizer = _tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    return config, hf.PixtralProcessor(images, tokenizer, 7, 2, template_with("[IMG]", ""))


def _glm4v():
    rope = {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 1, 1]}
    vision = {"depth": 2, "hidden_size": 16, "num_heads": 2, "image_size": 28, "patch_size": 7}
    names = ("image", "video", "image_start", "image_end", "video_start", "video_end")
    config = hf.Glm4vConfig(
        text_config=_text("glm4v_text", rope_parameters=rope),
        vision_config=vision | {"out_hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.15},
        **{f"{name}_token_id": number for number, name in enumerate(names, start=IMAGE)},
    )
    bounds = [f"<|{edge}_of_{kind}|>" for kind in ("image", "video") for edge in ("begin", "end")]
    media = {"patch_size": 7, "size": {"shortest_edge": 14 * 14, "longest_edge": 60 * 14 * 14}}
    return config, hf.Glm4vProcessor(
        hf.Glm4vImageProcessor(**media),
        _tokenizer("<|image|>", "<|video|>", *bounds),
        hf.Glm4vVideoProcessor(**media),
        template_with(*(f"<|begin_of_{kind}|><|{kind}|><|end_of_{kind}|>" for kind in ("image", "video"))),
    )


def _aya_vision():
    """Its template's marker is not a token."""
    text = _text("cohere2", logit_scale=0.5, **_SLIDING)
    config = hf.AyaVisionConfig(
        text_config=text, vision_config=_siglip(), image_token_index=IMAGE, alignment_intermediate_size=32
    )
    tokenizer = _tokenizer("<|IMG_PATCH|>", "<|START_OF_IMG|>", "<|END_OF_IMG|>")
    images = hf.GotOcr2ImageProcessor(size={"height": 28, "width": 28}, max_patches=4)
    sizes = {"patch_size": 7, "img_size": 28, "downsample_factor": 2}
    return config, hf.AyaVisionProcessor(images, tokenizer, chat_template=template_with("<image>", ""), **sizes)


def _idefics2():
    perceiver = {"hidden_size": 32, "resampler_n_latents": 4, "resampler_depth": 1, "resampler_n_heads": 4}
    config = hf.Idefics2Config(
        text_config=_text("mistral", sliding_window=6),
        vision_config=vision_config(16, 2, 42, 7),
        perceiver_config=perceiver | {"resampler_head_dim": 8, "num_key_value_heads": 2},
        image_token_id=IMAGE,
    )
    tokenizer = _tokenizer("<image>", "<fake_token_around_image>", "<end_of_utterance>")
    images = hf.Idefics2ImageProcessor(size={"shortest_edge": 14, "longest_edge": 42})
    return config, hf.Idefics2Processor(images, tokenizer, 4, template_with("<image>", ""))


def _mllama():
    """A layer that attends to the images is skipped for a prompt without any."""
    vision = {"hidden_size": 16, "num_hidden_layers": 2, "num_global_layers": 1, "attention_heads": 2}
    vision |= {"intermediate_size": 32, "vision_output_dim": 32, "intermediate_layers_indices": [0]}
    text = _text(
        "mllama_text_model", num_hidden_layers=3, cross_attention_layers=[1], pad_token_id=PAD, bos_token_id=260
    )
    config = hf.MllamaConfig(vision_config=vision | {"image_size": 28, "patch_size": 7}, text_config=text)
    config.image_token_index = IMAGE
    tokenizer = _tokenizer("<|image|>", "<s>", bos_token="<s>")
    images = hf.MllamaImageProcessor(size={"height": 28, "width": 28})
    return config, hf.MllamaProcessor(images, tokenizer, "<s>" + template_with("<|image|>", ""))


def _lfm2_vl():
    vision = {"model_type": "siglip2_vision_model", "num_patches": 16, "vision_use_head": False}
    config = hf.Lfm2VlConfig(
        text_config=_text("lfm2", **TEXT["lfm2"]),
        vision_config=vision_config(16, 2, 28, 7) | vision,
        image_token_id=IMAGE,
        projector_hidden_size=32,
    )
    sizes = {"min_image_tokens": 1, "max_image_tokens": 9, "encoder_patch_size": 7, "tile_size": 42}
    images = hf.Lfm2VlImageProcessor(do_image_splitting=False, **sizes)
    tokenizer = _tokenizer("<image>", "<|image_start|>", "<|image_end|>")
    return config, hf.Lfm2VlProcessor(images, tokenizer, template_with("<image>", ""))


def _paligemma():
    """It reads the whole prompt both ways."""
    text = _text("gemma", head_dim=8)
    config = hf.PaliGemmaConfig(text_config=text, vision_config=_siglip(), image_token_index=IMAGE, projection_dim=32)
    images = hf.SiglipImageProcessor(size={"height": 28, "width": 28}, image_seq_length=16)
    tokenizer = _tokenizer("<image>", "<s>", bos_token="<s>")
    return config, hf.PaliGemmaProcessor(images, tokenizer, template_with("<image>", ""))


def vision(folder, describe, *, seed=0, stop_ids=(EOS,)):
    config, processor = describe()
    torch.manual_seed(seed)
    return save(folder, _stirred(hf.AutoModelForImageTextToText.from_config(config)), processor, stop_ids)


VISION = {
    describe.__name__[1:]: partial(vision, describe=describe)
    for describe in (_llava_next, _mistral3, _glm4v, _aya_vision, _idefics2, _mllama, _lfm2_vl, _paligemma)
}
BUILDERS = {name: partial(text, model_type=name) for name in TEXT} | VISION
