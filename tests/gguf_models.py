"""Tiny random models as GGUF files, of each kind of cache that llama.cpp has."""

from benchmarks import tiny
from benchmarks.gguf_files import write_gguf

TEMPLATE = (
    "{% for tool in tools or [] %}[tool {{ tool.function.name }}]{% endfor %}"
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
# family -> (changes to the model, what its header adds)
KINDS = {
    "llama": ({"head_dim": 64}, {}),
    "gemma3": (
        {"num_hidden_layers": 6, "layer_types": 5 * ["sliding_attention"] + ["full_attention"]},
        {"attention.sliding_window": tiny.WINDOW},
    ),
    "hybrid": (
        {"block_auto_adjust_ff_dim": False},
        {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3},
    ),
    "latent": (
        {"kv_lora_rank": 64, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32},
        {
            "attention.head_count_kv": 1,
            "attention.key_length": 96,
            "attention.value_length": 64,
            "attention.key_length_mla": 64,
            "attention.value_length_mla": 32,
            "attention.kv_lora_rank": 64,
            "attention.q_lora_rank": 32,
            "leading_dense_block_count": 2,
            "expert_feed_forward_length": 32,
            "expert_shared_count": 1,
        },
    ),
}


def tiny_gguf(path, family="llama", weight_type="f16", metadata=None, **changes):
    """Writes the file, and returns the transformers model."""
    usual, header = KINDS[family]
    model, tokenizer = tiny.tiny_model(family, **(usual | changes)), tiny.byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    write_gguf(model, path, weight_type, tokenizer, **(header | (metadata or {})))
    return model
