"""llama.cpp on the same weights, through llama-cpp-python. `make bench-speed` builds it natively."""

import ctypes
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch

CHUNK = 512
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
    """One llama.cpp context, through the C interface, so that no Python wrapper is in its time."""

    def __init__(self, path: Path, cache_type: str, flash_attention: bool, capacity: int) -> None:
        llama_cpp.llama_log_set(_discard_log, None)
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        assert model is not None
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.kv_unified = capacity, capacity // CHUNK + 1, True
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.type_k = settings.type_v = CACHE_TYPES[cache_type]
        settings.flash_attn_type = int(flash_attention)
        self._context: Any = llama_cpp.llama_init_from_model(model, settings)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._batch: Any = llama_cpp.llama_batch_init(CHUNK, 0, 1)
        self._length = 0

    def fill(self, token_ids: list[int]) -> torch.Tensor:
        """Fill the cache, and return the logits after the first chunk.

        Its prefill on a quantized cache takes minutes at 4,096 tokens. So it reads one chunk, and copies
        of that are moved to the later positions: a step's work does not depend on what the cache holds.
        """
        context = self._context
        memory: Any = llama_cpp.llama_get_memory(context)
        logits = self.feed(token_ids[:CHUNK]).clone()
        state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(context, 0))()
        llama_cpp.llama_state_seq_get_data(context, state, len(state), 0)
        for sequence, start in enumerate(range(CHUNK, len(token_ids), CHUNK), 1):
            restored = llama_cpp.llama_state_seq_set_data(context, state, len(state), sequence)
            assert restored
            llama_cpp.llama_memory_seq_add(memory, sequence, -1, -1, start)
            llama_cpp.llama_memory_seq_cp(memory, sequence, 0, -1, -1)
        self._length = len(token_ids)
        assert llama_cpp.llama_memory_seq_pos_max(memory, 0) == len(token_ids) - 1
        return logits

    def feed(self, token_ids: list[int]) -> torch.Tensor:
        """The logits after the last token."""
        batch = self._batch
        batch.n_tokens = len(token_ids)
        for index, token in enumerate(token_ids):
            batch.token[index], batch.pos[index] = token, self._length + index
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
            batch.logits[index] = index == len(token_ids) - 1
        status = llama_cpp.llama_decode(self._context, batch)
        assert status == 0
        self._length += len(token_ids)
        logits = llama_cpp.llama_get_logits_ith(self._context, -1)
        return torch.from_numpy(np.ctypeslib.as_array(logits, (self._vocabulary,)))


@llama_cpp.llama_log_callback
def _discard_log(level: int, text: bytes, context: Any) -> None:
    pass
