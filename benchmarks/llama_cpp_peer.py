"""llama.cpp on the same weights, through llama-cpp-python. `make bench-speed` builds it natively."""

import ctypes
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import torch

from benchmarks.gguf_files import write_gguf

__all__ = ["CACHE_TYPES", "Peer", "write_gguf"]

CHUNK = 512
CACHE_TYPES = {
    "f16": llama_cpp.GGML_TYPE_F16,
    "q8_0": llama_cpp.GGML_TYPE_Q8_0,
    "q4_0": llama_cpp.GGML_TYPE_Q4_0,
}


class Peer:
    """One llama.cpp context, through the C interface, so that no Python wrapper is in its time."""

    def __init__(self, path: Path, cache_type: str, flash_attention: bool, capacity: int) -> None:
        llama_cpp.llama_log_set(_discard_log, None)
        llama_cpp.llama_backend_init()
        loading = llama_cpp.llama_model_default_params()
        loading.use_extra_bufts = False  # weights repacked for AMX decode more slowly, and are a copy each
        model = llama_cpp.llama_model_load_from_file(bytes(path), loading)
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
