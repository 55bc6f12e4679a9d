"""SmolLM2's trained weights inside other architectures, so that their code writes real text."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.tiny import SMOLLM

ARCHITECTURES = ("llama", "mistral", "mixtral", "qwen2", "phi3")
_CARRIED = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads "
    "max_position_embeddings rms_norm_eps rope_parameters tie_word_embeddings "
    "bos_token_id eos_token_id pad_token_id"
)


def transplant(architecture: str, source: str = SMOLLM, **overrides: Any) -> Any:
    llama = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    settings = {name: getattr(llama.config, name) for name in _CARRIED.split()}
    if architecture in ("mistral", "mixtral"):
        settings["sliding_window"] = None
    if architecture == "mixtral":
        settings |= {"num_local_experts": 2, "num_experts_per_tok": 1}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **{**settings, **overrides}))
    known = llama.state_dict()
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        parameter.copy_(_weight_for(name, known, parameter))
    return model


def _weight_for(name: str, known: dict[str, Tensor], parameter: Tensor) -> Tensor:
    if name in known:
        return known[name]
    layer = ".".join(name.split(".")[:3])
    if "qkv_proj" in name:
        return torch.cat([known[f"{layer}.self_attn.{part}_proj.weight"] for part in "qkv"])
    if "gate_up_proj" in name:  # Mixtral's experts all get the same
        return torch.cat([known[f"{layer}.mlp.{part}_proj.weight"] for part in ("gate", "up")])
    if "down_proj" in name:
        return known[f"{layer}.mlp.down_proj.weight"]
    assert name.endswith((".bias", "gate.weight")), name
    return torch.zeros_like(parameter) if name.endswith(".bias") else parameter


def plant_key_outliers(qwen2: Any) -> Any:
    """Large constant key channels, like those of the real Qwen2."""
    for layer in (qwen2.model.layers[0], qwen2.model.layers[-1]):
        bias = layer.self_attn.k_proj.bias.view(-1, 64)
        bias[:, 31], bias[:, 63] = 100.0, -100.0
    return qwen2
