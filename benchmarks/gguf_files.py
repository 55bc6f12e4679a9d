"""Writing a transformers model as a GGUF file, as far as our tests and benchmarks need."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
from torch import Tensor

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "gpt2": gguf.MODEL_ARCH.GPT2,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "lfm2": gguf.MODEL_ARCH.LFM2,
    "deepseek_v3": gguf.MODEL_ARCH.DEEPSEEK2,
}


def write_gguf(model: Any, path: Path, weight_type: str, tokenizer: Any = None, **metadata: Any) -> None:
    """Matrices take `weight_type`, such as f16 or q4_0. Without a tokenizer, it can be fed only token ids.

    Llama and GPT-2 compute what the original does. The other architectures have only its shapes.
    """
    config, architecture = model.config, _ARCHITECTURES[model.config.model_type]
    name = gguf.MODEL_ARCH_NAMES[architecture]
    writer = gguf.GGUFWriter(path, name)
    for key, value in (_sizes(config) | metadata).items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"{name}.{key}", value)  # type: ignore[operator]
    if tokenizer is None:
        writer.add_tokenizer_model("no_vocab")
    else:
        _add_tokenizer(writer, tokenizer, config)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    kind = gguf.GGMLQuantizationType[weight_type.upper()]
    for source, weight in _tensors(model):
        target = names.get_name(source, try_suffixes=(".weight", ".bias"))
        assert target is not None, source
        if weight.ndim == 1 or "pos" in target.partition(".")[0] or ".conv." in target:
            writer.add_tensor(target, weight.contiguous().numpy())
        else:
            writer.add_tensor(target, gguf.quantize(weight.contiguous().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _sizes(config: Any) -> dict[str, Any]:
    heads = config.num_attention_heads
    sizes = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": heads,
        "vocab_size": config.vocab_size,
    }
    if config.model_type == "gpt2":
        epsilon = config.layer_norm_epsilon
        return sizes | {
            "feed_forward_length": 4 * config.hidden_size,
            "attention.layer_norm_epsilon": epsilon,
        }
    head_size = getattr(config, "head_dim", config.hidden_size // heads)
    return sizes | {
        "feed_forward_length": config.intermediate_size,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": getattr(config, "rms_norm_eps", 1e-5),
        "rope.dimension_count": head_size,
        "rope.freq_base": float(config.rope_parameters.get("rope_theta", 10_000)),
    }


def _tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    config = model.config
    for name, parameter in model.named_parameters():
        weight = parameter.detach().float()
        if config.model_type == "llama" and ("q_proj" in name or "k_proj" in name):
            # llama.cpp's RoPE turns neighbouring channels.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        elif ".c_" in name and weight.ndim == 2:  # GPT-2 keeps its matrices transposed
            weight = weight.T
        elif name.endswith("conv.conv.weight"):
            weight = weight[:, 0]
        elif "kv_b_proj" in name:  # apart, so that attention can stay in the latent's space
            by_head = weight.unflatten(0, (config.num_attention_heads, -1))
            keys, weight = by_head.split([config.qk_nope_head_dim, config.v_head_dim], dim=1)
            yield name.replace("kv_b", "k_b"), keys.transpose(1, 2)
            name = name.replace("kv_b", "v_b")
        yield name, weight


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any, config: Any) -> None:
    """A byte-level BPE, split into words as GPT-2's is, or as SmolLM's, which sets digits apart first."""
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    tokens = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    special = {entry["id"] for entry in description["added_tokens"] if entry["special"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2" if config.model_type == "gpt2" else "smollm")
    writer.add_token_list([token or f"[PAD{index}]" for index, token in enumerate(tokens)])
    writer.add_token_types(
        [
            kinds.CONTROL if index in special else kinds.NORMAL if token else kinds.UNUSED
            for index, token in enumerate(tokens)
        ]
    )
    # llama.cpp insists on a merge. No text holds this one, since bytes are spelt as printable characters.
    writer.add_token_merges([" ".join(pair) for pair in description["model"]["merges"]] or ["\x01 \x02"])
    writer.add_bos_token_id(tokenizer.eos_token_id if tokenizer.bos_token is None else tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
