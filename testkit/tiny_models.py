"""Models of a few thousand parameters, in any architecture that transformers has."""

import copy
import dataclasses

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

FAMILIES = (
    "gpt2",
    "llama",
    "llama4_text",
    "qwen2",
    "qwen3",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "qwen3_moe",
    "qwen3_next",
    "mistral",
    "mixtral",
    "gemma2",
    "gemma3_text",
    "gemma3n_text",
    "gemma4_text",
    "phi3",
    "deepseek_v3",
    "gpt_oss",
    "glm4",
    "olmo2",
    "granite",
    "cohere",
)

# One of each kind of linear module and of layer. The model sweep tries LoRA on every family.
LORA_FAMILIES = ("gpt2", "llama", "phi3", "gemma4_text", "qwen3_next", "deepseek_v3", "gpt_oss")

MULTIMODAL_FAMILIES = ("gemma3", "gemma4", "llama4", "mistral3", "qwen3_5", "qwen3_vl")

SPECIAL_TOKENS = ("<|pad|>", "<|im_start|>", "<|im_end|>", "<|endoftext|>")
VOCAB_SIZE = len(SPECIAL_TOKENS) + 256

CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# Each key lists the names that different configs have for one size.
_SIZES = {
    "vocab_size vocab_size_per_layer_input": VOCAB_SIZE,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "max_position_embeddings original_max_position_embeddings": 2048,
    "is_decoder": True,
    "num_hidden_layers decoder_layers num_decoder_layers": 4,
    "hidden_size word_embed_proj_dim": 32,
    "intermediate_size intermediate_size_mlp ffn_dim decoder_ffn_dim dff dim_ff": 64,
    "num_attention_heads decoder_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim global_head_dim": 8,
    "rotary_dim": 4,
    # Mixtures of experts.
    "num_experts num_local_experts n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size shared_expert_intermediate_size": 16,
    "n_group topk_group first_k_dense_replace n_shared_experts": 1,
    # Latent and sparse attention.
    "kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim": 8,
    "index_n_heads": 24,  # with few, many keys tie for the last place
    "index_head_dim": 16,
    # Linear attention and state spaces.
    "linear_key_head_dim linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim mamba_d_state ssm_state_size": 8,
    "mamba_chunk_size chunk_size": 8,
    "mamba_d_ssm": 64,
    "n_groups": 1,
    # Inputs of each layer's own.
    "hidden_size_per_layer_input": 8,
    "laurel_rank": 4,
    # Vision towers.
    "depth": 2,
    "out_hidden_size vision_output_dim projector_input_dim projector_output_dim": 32,
    "num_position_embeddings position_embedding_size": 16,
    "image_size": 32,
}

# Lengths at which a model begins to act differently.
_WINDOWS = (
    "sliding_window sliding_window_size window_size attention_window_size "
    "attention_chunk_size floor_scale index_topk"
)

_ALTERNATING = ["sliding_attention", "full_attention"] * 2
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}

# What sets a family apart, exaggerated so that a test notices if the engine gets it wrong.
_TRAITS = {
    "llama4_text": {"no_rope_layer_interval": 2, "interleave_moe_layer_step": 2},
    "qwen2": {"tie_word_embeddings": True},
    "gemma2": {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gemma3_text": {"layer_types": _ALTERNATING, "query_pre_attn_scalar": 4},
    "gemma3n_text": {
        "layer_types": _ALTERNATING,
        "num_kv_shared_layers": 2,
        "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
        "final_logit_softcapping": 2.0,
    },
    "gemma4_text": {
        "layer_types": _ALTERNATING,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "final_logit_softcapping": 2.0,
    },
    "gpt_oss": {"rope_parameters": _YARN},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.5},
    "gemma4": {
        "vision_config": {
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_hidden_layers": 1,
            "position_embedding_size": 16,
        }
    },
    # The rest of these only make a config valid at this size.
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 64},
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
}


def tiny_config(family="llama", *, dropout=0.0, window=4, **overrides):
    """`family` is a `model_type`. `dropout` and `window` set every kind of each that it has."""
    config_class = CONFIG_MAPPING[family]
    defaults = {field.name: field.default for field in dataclasses.fields(config_class)}
    settings = _sub_configs(config_class, dropout, window)
    for names, size in (_SIZES | {_WINDOWS: window}).items():
        for name in names.split():
            own_name = name if name in defaults else config_class.attribute_map.get(name)
            if own_name in defaults:
                settings[own_name] = size
    if "kv_lora_rank" in settings:  # latent attention has no grouped heads, and derives its head size
        settings["num_key_value_heads"] = 4
        settings.pop("head_dim", None)
    for name, default in defaults.items():
        if ("dropout" in name or name.endswith("pdrop")) and type(default) in (int, float):
            settings[name] = dropout
        elif "layerdrop" in name or "jitter" in name:
            settings[name] = 0.0
    return config_class(**settings | copy.deepcopy(_TRAITS.get(family, {})) | overrides)


def _sub_configs(config_class, dropout, window):
    if not {"text_config", "vision_config"} & config_class.sub_configs.keys():
        return {}
    parts = {name: getattr(config_class(), name) for name in config_class.sub_configs}
    return {
        name: tiny_config(part.model_type, dropout=dropout, window=window)
        for name, part in parts.items()
        if part
    }


def tiny_model(family="llama", **overrides):
    """The same fp32 model every time, in training mode. A multimodal one has its vision tower."""
    config = tiny_config(family, **overrides)
    sees = getattr(config, "vision_config", None) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return seeded_model(config, AutoModelForImageTextToText if sees else AutoModelForCausalLM)


def seeded_model(config, auto_class=AutoModelForCausalLM):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = auto_class.from_config(config, dtype=torch.float32)
        # Fresh models are full of zeros and ones, behind which a wrong gradient can hide.
        for tensor in model.state_dict(keep_vars=True).values():
            if tensor.is_floating_point() and (tensor.requires_grad or tensor.ndim < 2):  # not a causal mask
                tensor.data.add_(torch.randn_like(tensor), alpha=0.05)
    return model.train()


def tiny_tokenizer():
    """One token a byte, after the special ones."""
    symbols = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(SPECIAL_TOKENS))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<|pad|>", eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )


def save_tiny_model(folder, family="llama", dtype=torch.float32, **overrides):
    tiny_model(family, **overrides).to(dtype).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
