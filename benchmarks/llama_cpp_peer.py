"""llama.cpp on the same weights, through llama-cpp-python. `make bench-speed` builds it natively."""

from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch

CACHE_TYPES = {
    "f16": llama_cpp.GGML_TYPE_F16,
    "q8_0": llama_cpp.GGML_TYPE_Q8_0,
    "q4_0": llama_cpp.GGML_TYPE_Q4_0,
}


def write_gguf(model: Any, path: Path, weight_type: str) -> None:
    """A Llama model with 16-bit matrices and no vocabulary, since it is fed token ids."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    kind = gguf.GGMLQuantizationType[weight_type.upper()]
    for name, parameter in model.named_parameters():
        weight = parameter.detach().float()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp's RoPE turns neighbouring channels
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        target = names.get_name(name, try_suffixes=(".weight",))
        assert target is not None
        if weight.ndim == 1:
            writer.add_tensor(target, weight.numpy())
        else:
            writer.add_tensor(target, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Peer:
    def __init__(self, path: Path, cache_type: str, flash_attention: bool, capacity: int) -> None:
        threads = torch.get_num_threads()
        self._llama = llama_cpp.Llama(
            str(path),
            n_ctx=capacity,
            n_threads=threads,
            n_threads_batch=threads,
            type_k=CACHE_TYPES[cache_type],
            type_v=CACHE_TYPES[cache_type],
            flash_attn=flash_attention,
            verbose=False,
        )

    def feed(self, token_ids: list[int]) -> torch.Tensor:
        """The logits after the last token."""
        self._llama.eval(token_ids)
        logits = llama_cpp.llama_get_logits_ith(self._llama.ctx, -1)
        return torch.from_numpy(np.ctypeslib.as_array(logits, (self._llama.n_vocab(),)))
