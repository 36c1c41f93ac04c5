"""Small random checkpoints with the real architectures and processors."""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# Like LLaVA-OneVision's own template, this one renders typed content only.
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }} "
    "{% for part in message['content'] if part is mapping %}"
    "{{ '<image>' if part['type'] == 'image' else part['text'] }}"
    "{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<image>", "<video>"]
SMOL_TOKENS = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
PAD, EOS, IMAGE, VIDEO = 256, 258, 259, 260


def byte_tokenizer(special_tokens=SPECIAL_TOKENS, words=0, pad_token="<|endoftext|>"):
    """One id a byte, then the special tokens, then `words` ids that only sampling reaches."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *special_tokens, *(f"w{n}" for n in range(words))]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(list(special_tokens))
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", pad_token=pad_token)


def _text_config(model_type, hidden, head, layers, mlp, spread, context):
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


def _vision_config(hidden, layers, tile, patch):
    return {
        "hidden_size": hidden,
        "intermediate_size": 4 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "image_size": tile,
        "patch_size": patch,
    }


def _save(folder, model, processor, stop_ids):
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
    **config,
):
    pinpoints = [[tile * down, tile * across] for down in range(1, 7) for across in range(1, 7)]
    text = _text_config("qwen2", hidden, head, layers, mlp, spread, context) | {"tie_word_embeddings": tied}
    vision = _vision_config(tower_hidden, tower_layers, tile, patch)
    torch.manual_seed(seed)
    model = hf.LlavaOnevisionForConditionalGeneration(
        hf.LlavaOnevisionConfig(
            text_config=text,
            vision_config=vision | {"model_type": "siglip_vision_model", "vision_use_head": False},
            image_token_index=IMAGE,
            video_token_index=VIDEO,
            image_grid_pinpoints=pinpoints,
            **config,
        )
    )
    processor = hf.LlavaOnevisionProcessor(
        image_processor=hf.LlavaOnevisionImageProcessor(
            size={"height": tile, "width": tile}, image_grid_pinpoints=pinpoints
        ),
        video_processor=hf.LlavaOnevisionVideoProcessor(),
        tokenizer=tokenizer or byte_tokenizer(),
        num_image_tokens=(tile // patch) ** 2,
        vision_feature_select_strategy="full",
        chat_template=CHAT_TEMPLATE,
    )
    return _save(folder, model, processor, stop_ids)


def smolvlm(folder, *, seed=0, architecture="Idefics3", stop_ids=(EOS,)):
    """`architecture` is Idefics3, as in SmolVLM, or SmolVLM, as in SmolVLM2."""
    torch.manual_seed(seed)
    config = getattr(hf, f"{architecture}Config")(
        text_config=_text_config("llama", 32, 272, 2, 2, 0.15, 4096),
        vision_config=_vision_config(16, 2, 32, 8),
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
    return _save(folder, getattr(hf, f"{architecture}ForConditionalGeneration")(config), processor, stop_ids)
