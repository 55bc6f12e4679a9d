"""Python that exports a model and writes with it in ONNX Runtime."""

import re

from kvlens.runs import CompareSettings, Lane

# Whatever comes from the run goes in through repr, so a prompt or an opened file cannot add code.
_SNIPPET = """\
import json, subprocess, sys
from pathlib import Path

import numpy as np
import onnxruntime
from transformers import AutoTokenizer

folder = Path({folder!r})
if not folder.exists():
    export = ["export-onnx", "--model", {model!r}, "--cache-bits", {bits!r}, "--out", folder]
    subprocess.run([sys.executable, "-m", "kvlens", *export], check=True)
tokenizer = AutoTokenizer.from_pretrained(folder)
session = onnxruntime.InferenceSession(folder / "model.onnx")
stop_tokens = {stop_tokens}

prompt = {prompt!r}
{tokenize}

types = {{"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int8)": np.int8}}
cache = {{
    past.name: np.zeros((1, past.shape[1], 0, past.shape[3]), types[past.type])
    for past in session.get_inputs()[3:]
}}
new, seen, written = inputs["input_ids"][0].tolist(), 0, []
{seed}for _ in range({max_new_tokens}):
    tokens = {{
        "input_ids": np.array([new], np.int64),
        "attention_mask": np.ones((1, seen + len(new)), np.int64),
        "position_ids": np.arange(seen, seen + len(new), dtype=np.int64)[None],
    }}
    logits, *present = session.run(None, tokens | cache)
    cache, seen = dict(zip(cache, present)), seen + len(new)
    new = [int(np.argmax(logits[0, -1]{noise}))]
    written += new
    if new[0] in stop_tokens:
        break
print(tokenizer.decode(written, skip_special_tokens=True))
print(sum(array.nbytes for array in cache.values()), "bytes in the cache")
"""
_STOP_TOKENS = 'json.loads((folder / "kvlens_onnx.json").read_text())["stop_tokens"]'


def onnx_snippet(settings: CompareSettings, lane: Lane, tokenize: str) -> str:
    """`tokenize` is the code that turns `prompt` into `inputs`."""
    bits, sampled = "8" if lane.cache == "onnx:8" else "32", settings.temperature > 0
    name = "-".join(re.findall(r"\w+", settings.model))[-100:]
    return _SNIPPET.format(
        folder=f"onnx{bits}-{name}",
        model=settings.model,
        bits=bits,
        stop_tokens="[]" if settings.ignore_eos else _STOP_TOKENS,
        prompt=settings.prompt,
        tokenize=tokenize,
        seed=f"random = np.random.default_rng({settings.seed})  # numpy draws other numbers than KV Lens\n"
        * sampled,
        max_new_tokens=settings.max_new_tokens,
        noise=f" + {settings.temperature} * random.gumbel(size=logits.shape[-1])" * sampled,
    )
