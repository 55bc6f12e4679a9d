"""Chat templates, and a tiny model that has one."""

from benchmarks import tiny

END = "<|endoftext|>"
# Any role and only its text, as SmolLM2's has it.
PLAIN = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}" + END + "\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
WITH_TOOLS = "{% for t in tools or [] %}[offer]{{ t.function.name }}\n{% endfor %}" + PLAIN.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}",
)
# Only a user and an assistant in turn, as Gemma 2's has it.
STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
) + PLAIN


def chat_tokenizer(template=PLAIN):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def save_chat_model(folder, template=PLAIN):
    """It writes only printable ASCII, so that its replies are read back as the tokens that it wrote."""
    model, tokenizer = tiny.tiny_model(max_position_embeddings=4096), chat_tokenizer(template)
    for token in range(model.config.vocab_size):
        text = tokenizer.decode([token]) if token < tiny.EOS else ""
        model.lm_head.weight[token] *= bool(text) and text.isascii() and text.isprintable()
    for layer in model.model.layers:  # or it would write one letter over and over, whatever the cache
        layer.self_attn.q_proj.weight *= 3
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
