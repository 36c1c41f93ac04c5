"""Small random checkpoints with the real architectures and processors."""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# Like LLaVA-OneVision's own template, this one renders typed content only.
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }} "
    "{% for part in message['content'] if part is mapping %}"
    "{{ part['text'] if part['type'] == 'text' else '<' + part['type'] + '>' }}"
    "{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
TEXT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] + ' ' + m['content'] }}<|im_end|>{% endfor %}assistant:"
)
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<image>", "<video>"]
SMOL_TOKENS = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
PAD, EOS, IMAGE, VIDEO = 256, 258, 259, 260
QWEN_TOKENS = [*SPECIAL_TOKENS[:3], "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
QWEN_IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": 261, "vision_end_token_id": 262}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 16,
}
# A random model seldom samples one given id. With many stop ids, its completions differ in length.
MANY_STOP_IDS = (EOS, *range(100, 150))


def byte_tokenizer(special_tokens=SPECIAL_TOKENS, words=0, pad_token="<|endoftext|>", **named):
    """One id a byte, then the special tokens, then `words` ids that only sampling reaches."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *special_tokens, *(f"w{n}" for n in range(words))]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(list(special_tokens))
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", pad_token=pad_token, **named)


def text_config(model_type, hidden, head, layers, mlp, spread, context):
    return {
        "model_type": model_type,
        "vocab_size": head,
        "hidden_size": hidden,
        "intermediate_size": mlp * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": context,
        "initializer_range": spread,
        "bos_token_id": None,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }


def vision_config(hidden, layers, tile, patch):
    return {
        "hidden_size": hidden,
        "intermediate_size": 4 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "image_size": tile,
        "patch_size": patch,
    }


def save(folder, model, processor, stop_ids):
    for name, weight in model.named_parameters():
        if name.endswith("linear_attn.A_log"):  # as drawn, a state is gone after one token, and its leak would not show
            weight.data -= 4
    model.generation_config = hf.GenerationConfig(eos_token_id=list(stop_ids), pad_token_id=PAD)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def llava_onevision(
    folder,
    *,
    seed=0,
    hidden=32,
    head=272,
    layers=2,
    mlp=2,
    tied=False,
    tower_hidden=16,
    tower_layers=2,
    tile=28,
    patch=7,
    spread=0.15,
    context=4096,
    stop_ids=(EOS,),
    tokenizer=None,
    text_changes=None,
    vision_changes=None,
    dtype=torch.float32,
    **config,
):
    pinpoints = [[tile * down, tile * across] for down in range(1, 7) for across in range(1, 7)]
    text = text_config("qwen2", hidden, head, layers, mlp, spread, context) | {"tie_word_embeddings": tied}
    vision = vision_config(tower_hidden, tower_layers, tile, patch)
    torch.manual_seed(seed)
    vision |= {"model_type": "siglip_vision_model", "vision_use_head": False}
    model = hf.AutoModelForImageTextToText.from_config(
        hf.LlavaOnevisionConfig(
            text_config=text | (text_changes or {}),
            vision_config=vision | (vision_changes or {}),
            image_token_index=IMAGE,
            video_token_index=VIDEO,
            image_grid_pinpoints=pinpoints,
            **config,
        ),
        dtype=dtype,
    )
    processor = hf.LlavaOnevisionProcessor(
        image_processor=hf.LlavaOnevisionImageProcessor(
            size={"height": tile, "width": tile}, image_grid_pinpoints=pinpoints
        ),
        video_processor=hf.LlavaOnevisionVideoProcessor(size={"height": tile, "width": tile}),
        tokenizer=tokenizer or byte_tokenizer(),
        num_image_tokens=(tile // patch) ** 2,
        vision_feature_select_strategy="full",
        chat_template=CHAT_TEMPLATE,
    )
    return save(folder, model, processor, stop_ids)


def smolvlm(folder, *, seed=0, architecture="Idefics3", stop_ids=(EOS,)):
    """`architecture` is Idefics3, as in SmolVLM, or SmolVLM, as in SmolVLM2."""
    torch.manual_seed(seed)
    config = getattr(hf, f"{architecture}Config")(
        text_config=text_config("llama", 32, 272, 2, 2, 0.15, 4096),
        vision_config=vision_config(16, 2, 32, 8),
        image_token_id=IMAGE,
        pad_token_id=PAD,
        scale_factor=2,
    )
    processor = getattr(hf, f"{architecture}Processor")(
        image_processor=getattr(hf, f"{architecture}ImageProcessor")(
            size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
        ),
        tokenizer=byte_tokenizer(SPECIAL_TOKENS + SMOL_TOKENS),
        image_seq_len=4,
        chat_template=CHAT_TEMPLATE,
        **({"video_processor": hf.SmolVLMVideoProcessor()} if architecture == "SmolVLM" else {}),
    )
    return save(folder, getattr(hf, f"{architecture}ForConditionalGeneration")(config), processor, stop_ids)


def template_with(image, video):
    """The chat template, with a family's own markers."""
    marker = f"('{image}' if part['type'] == 'image' else '{video}')"
    return CHAT_TEMPLATE.replace("'<' + part['type'] + '>'", marker)


QWEN_TEMPLATE = template_with(*(f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")))


def qwen_vl(folder, *, seed=0, architecture="Qwen2VL", hidden=32, stop_ids=(EOS,)):
    """`architecture` is Qwen2VL or Qwen2_5_VL. The second has windows smaller than the test images."""
    text = text_config(None, hidden, 272, 2, 2, 0.15, 4096)
    del text["model_type"]
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100, "mrope_section": [hidden // 8 - 2, 1, 1]}
    vision = {"depth": 2, "num_heads": 2, "patch_size": 7, "initializer_range": 0.15}
    if architecture == "Qwen2VL":
        vision |= {"embed_dim": 16, "hidden_size": hidden}
    else:
        vision |= {"hidden_size": 16, "intermediate_size": 32, "out_hidden_size": hidden}
        vision |= {"window_size": 28, "fullatt_block_indexes": [1]}
    torch.manual_seed(seed)
    config = getattr(hf, f"{architecture}Config")(text_config=text, vision_config=vision, **QWEN_IDS)
    media = {"patch_size": 7, "size": {"shortest_edge": 14 * 14, "longest_edge": 60 * 14 * 14}}
    processor = getattr(hf, f"{architecture}Processor")(
        image_processor=hf.Qwen2VLImageProcessor(**media),
        video_processor=hf.Qwen2VLVideoProcessor(**media),
        tokenizer=byte_tokenizer(QWEN_TOKENS),
        chat_template=QWEN_TEMPLATE,
    )
    return save(folder, getattr(hf, f"{architecture}ForConditionalGeneration")(config), processor, stop_ids)


def internvl(folder, *, seed=0, hidden=32, stop_ids=(EOS,), **config):
    named = {"context_image_token": "<IMG_CONTEXT>", "video_token": "<video>"}
    named |= {"start_image_token": "<img>", "end_image_token": "</img>"}
    torch.manual_seed(seed)
    config = hf.InternVLConfig(
        text_config=text_config("qwen2", hidden, 272, 2, 2, 0.15, 4096),
        vision_config=vision_config(16, 2, (28, 28), (7, 7)) | {"initializer_range": 0.15},
        image_token_id=IMAGE,
        image_seq_length=4,
        **config,
    )
    processor = hf.InternVLProcessor(
        image_processor=hf.GotOcr2ImageProcessor(size={"height": 28, "width": 28}),
        video_processor=hf.InternVLVideoProcessor(),
        tokenizer=byte_tokenizer([*SPECIAL_TOKENS[:3], *named.values()], extra_special_tokens=named),
        image_seq_length=4,
        chat_template=template_with("<IMG_CONTEXT>", "<video>"),
    )
    return save(folder, hf.InternVLForConditionalGeneration(config), processor, stop_ids)


def text_model(folder, *, seed=0, model_type="llama", hidden=32, layers=2, stop_ids=(EOS,), words=0, **changes):
    settings = text_config(model_type, hidden, 272, layers, 2, 0.15, 4096) | {"sliding_window": None, "head_dim": 8}
    settings |= (EXPERTS if "moe" in model_type else {}) | (hybrid(layers) if "qwen3_5" in model_type else {})
    torch.manual_seed(seed)
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**settings | changes))
    return save(folder, model, byte_tokenizer(SPECIAL_TOKENS[:3], words, chat_template=TEXT_TEMPLATE), stop_ids)


def hybrid(layers, heads=2, dim=8):
    """Qwen3.5's text settings: every fourth layer attends, and the last."""
    kinds = ["full" if number % 4 == 3 or number == layers - 1 else "linear" for number in range(layers)]
    settings = {"linear_num_key_heads": heads, "linear_num_value_heads": 2 * heads}
    settings |= {"linear_key_head_dim": dim, "linear_value_head_dim": dim}
    return settings | {"layer_types": [f"{kind}_attention" for kind in kinds]}


def qwen3_vl(
    folder,
    *,
    seed=0,
    model_type="qwen3_vl",
    hidden=32,
    head=272,
    layers=3,
    mlp=2,
    tied=False,
    tower_hidden=16,
    tower_layers=3,
    patch=7,
    most_tokens=60,
    spread=0.15,
    context=4096,
    stop_ids=(EOS,),
    words=0,
    pad_token="<|endoftext|>",
    text_changes=None,
):
    """`model_type` is qwen3_vl or qwen3_5, each with or without _moe. All have the same processor."""
    text = text_config(f"{model_type}_text", hidden, head, layers, mlp, spread, context) | {"head_dim": hidden // 4}
    text |= EXPERTS if "moe" in model_type else {}
    rotated = hidden // 8
    rope = {"rope_type": "default", "rope_theta": 100, "mrope_interleaved": True, "partial_rotary_factor": 1.0}
    vision = {"depth": tower_layers, "hidden_size": tower_hidden, "intermediate_size": 4 * tower_hidden}
    vision |= {"num_heads": 2, "patch_size": patch, "out_hidden_size": hidden, "num_position_embeddings": 36}
    if "qwen3_5" in model_type:
        text |= hybrid(layers, dim=hidden // 4)
        rope["partial_rotary_factor"], rotated = 0.75, 3 * rotated // 4
    else:
        vision["deepstack_visual_indexes"] = list(range(tower_layers - 1))
    text["rope_parameters"] = rope | {"mrope_section": [rotated - 2 * (rotated // 3), rotated // 3, rotated // 3]}
    torch.manual_seed(seed)
    config = hf.AutoConfig.for_model(
        model_type,
        text_config=text | {"tie_word_embeddings": tied} | (text_changes or {}),
        vision_config=vision | {"initializer_range": spread},
        tie_word_embeddings=tied,
        **QWEN_IDS,
    )
    token = (2 * patch) ** 2
    media = {"patch_size": patch, "size": {"shortest_edge": token, "longest_edge": most_tokens * token}}
    processor = hf.Qwen3VLProcessor(
        image_processor=hf.Qwen2VLImageProcessor(**media),
        video_processor=hf.Qwen3VLVideoProcessor(**media),
        tokenizer=byte_tokenizer(QWEN_TOKENS, words, pad_token),
        chat_template=QWEN_TEMPLATE,
    )
    return save(folder, hf.AutoModelForImageTextToText.from_config(config), processor, stop_ids)


def gemma3(folder, *, seed=0, hidden=32, stop_ids=(EOS,)):
    """Its window is shorter than any prompt, and than an image's nine tokens."""
    named = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    text = text_config("gemma3_text", hidden, 272, 2, 2, 0.15, 4096) | {"head_dim": 8, "query_pre_attn_scalar": 8}
    text |= {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    torch.manual_seed(seed)
    config = hf.Gemma3Config(
        text_config=text,
        vision_config=vision_config(16, 2, 42, 7) | {"vision_use_head": False},
        mm_tokens_per_image=9,
        image_token_index=IMAGE,
        boi_token_index=260,
        eoi_token_index=261,
    )
    model = hf.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.15)  # it starts at zero
    processor = hf.Gemma3Processor(
        image_processor=hf.Gemma3ImageProcessor(size={"height": 42, "width": 42}),
        tokenizer=byte_tokenizer([*SPECIAL_TOKENS[:3], *named.values()], extra_special_tokens=named),
        image_seq_length=9,
        chat_template=template_with("<start_of_image>", ""),
    )
    return save(folder, model, processor, stop_ids)
