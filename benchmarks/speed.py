"""Decode speed at batch 1: KV Lens, plain transformers and llama.cpp, taking turns within one run."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, DynamicCache, QuantizedCache

from benchmarks.common import SMALL, Target, finish, passages, print_environment, print_table, tokens_of
from benchmarks.llama_cpp_peer import CHUNK, Peer, write_gguf
from kvlens import cache_bytes, make_cache, parse_spec
from kvlens.caches import unavailable_reason
from kvlens.caches.feeding import cache_argument, call_model
from kvlens.caches.layer import our_layers
from kvlens.engines import Prefill, TransformersEngine, load_engine
from kvlens.kernels import attention
from kvlens.kernels.layout import Scoring
from kvlens.libraries import collector_paused
from kvlens.measure.divergence import kl_divergence, log_probabilities

SHORT, LONG = 512, 4096
ROUNDS, STEPS = 8, 16  # 128 steps in all, so that every cache pays for its flushes

PLAIN_READ = "limit: a plain read of the weights and the float32 cache"

Turn = Callable[[int], object]  # takes the number of the round


def take_turns(contenders: dict[str, Turn], rounds: int = ROUNDS) -> dict[str, list[float]]:
    """Seconds for each round, after one round of warm-up."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds + 1):
        for name, turn in contenders.items():
            with collector_paused():
                started = time.perf_counter()
                turn(number)
                seconds[name].append(time.perf_counter() - started)
    return {name: times[1:] for name, times in seconds.items()}


def rates(title: str, seconds: dict[str, list[float]], work: float = STEPS) -> dict[str, float]:
    overall = {name: work * len(times) / sum(times) for name, times in seconds.items()}
    rows = [
        [name, f"{overall[name]:.1f}", f"{work / max(times):.1f} to {work / min(times):.1f}"]
        for name, times in seconds.items()
    ]
    print_table([title, "overall", "rounds"], rows)
    return overall


def filled(cache: Any, prefill: Prefill) -> Any:
    for index, exact in enumerate(prefill.cache.layers):
        layer = cache.layers[index]
        getattr(layer, "fill", layer.update)(exact.keys, exact.values)
    return cache


def decode_rates(engine: TransformersEngine, plain: Any, gguf_path: Path, length: int) -> dict[str, float]:
    token_ids = tokens_of(engine, passages()[0], length + (ROUNDS + 1) * STEPS)
    prefill = engine.prefill(token_ids[:length])

    step_bytes = engine.weight_bytes + cache_bytes(prefill.cache)
    print(f"A step of `full` reads {step_bytes / 1e6:.0f} MB.\n")

    def stepping(step: Callable[[int], object]) -> Turn:
        return lambda number: [step(token) for token in token_ids[length + number * STEPS :][:STEPS]]

    def ours(spec: str) -> Turn:
        cache = engine.fill_cache(parse_spec(spec), prefill)
        return stepping(lambda token: engine.step(torch.tensor([token]), cache))

    def theirs(cache: Any) -> Turn:
        filled(cache, prefill)
        return stepping(lambda token: call_model(plain, torch.tensor([[token]]), cache))

    def peer(cache_type: str, flash_attention: bool = True) -> Turn:
        llama = Peer(gguf_path, cache_type, flash_attention, len(token_ids))
        logits = llama.fill(token_ids[:length])
        if cache_type == "f16" and length == CHUNK:
            gap = float(kl_divergence(log_probabilities(prefill.logits), log_probabilities(logits)))
            assert gap < 0.01, f"llama.cpp is not running the same model: KL {gap}"
        return stepping(lambda token: llama.feed([token]))

    contenders = {
        **{f"KV Lens `{spec}`": ours(spec) for spec in ("full", "half", "quanto:4", "packed:4")},
        "transformers, DynamicCache": theirs(DynamicCache(config=plain.config)),
        "transformers, quanto 4-bit": theirs(QuantizedCache("quanto", plain.config, nbits=4)),
        **{f"llama.cpp, {cache_type}": peer(cache_type) for cache_type in ("f16", "q8_0", "q4_0")},
        "llama.cpp, f16, no flash attention": peer("f16", flash_attention=False),
        PLAIN_READ: plain_read(step_bytes),
    }
    return rates(f"tokens/s at {length:,} tokens", take_turns(contenders))


def generate_speedup(engine: TransformersEngine, model: Any) -> float:
    prefill = engine.prefill(tokens_of(engine, passages()[0], LONG))

    def generating(cache: Any) -> Turn:
        texts = [torch.tensor([[*prefill.token_ids, int(prefill.logits.argmax())]])]
        options = {
            cache_argument(type(model)): filled(cache, prefill),
            "max_new_tokens": STEPS,
            "min_new_tokens": STEPS,
        }
        return lambda _: texts.append(
            model.generate(texts[-1], attention_mask=torch.ones_like(texts[-1]), **options)
        )

    caches = {"DynamicCache": DynamicCache(config=model.config), "`packed:4`": make_cache("packed:4", model)}
    found = rates(
        "tokens/s in `model.generate`",
        take_turns({name: generating(cache) for name, cache in caches.items()}, ROUNDS // 2),
    )
    return found["`packed:4`"] / found["DynamicCache"]


def attention_speedup(engine: TransformersEngine) -> float:
    """Over all layers in turn, so that neither side finds its data in the processor's cache."""
    prefill = engine.prefill(tokens_of(engine, passages()[0], LONG))
    shape = engine.geometry.attention_layers[0]
    query = torch.randn(1, engine.model.config.num_attention_heads, 1, shape.key_dim)
    stacked, scoring = query.view(1, shape.kv_heads, -1, shape.key_dim), Scoring(shape.key_dim**-0.5)
    sdpa, exact = torch.nn.functional.scaled_dot_product_attention, prefill.cache.layers

    def fused(spec: str) -> Turn:
        layers: list[Any] = list(our_layers(engine.fill_cache(parse_spec(spec), prefill)))
        return lambda _: [
            attention.attend(query, at.stored_rows(), at.stored_blocks(), scoring) for at in layers
        ]

    contenders: dict[str, Turn] = {
        "SDPA, as transformers calls it": lambda _: [
            sdpa(query, at.keys, at.values, enable_gqa=True) for at in exact
        ],
        "SDPA, grouped heads stacked": lambda _: [sdpa(stacked, at.keys, at.values) for at in exact],
        **{f"`{spec}`": fused(spec) for spec in ("half", "fp8,scales=unit", "packed:4", "packed:2")},
    }
    found = rates("attention alone, steps/s", take_turns(contenders, rounds=50), work=1)
    return found["`packed:4`"] / found["SDPA, as transformers calls it"]


def prefill_ratio(engine: TransformersEngine, plain: Any) -> float:
    token_ids = tokens_of(engine, passages()[0], SHORT + ROUNDS)
    contenders: dict[str, Turn] = {  # another prompt each round, or the prefill would be reused
        "KV Lens": lambda n: engine.prefill(token_ids[n : n + SHORT]),
        "transformers": lambda n: call_model(plain, torch.tensor([token_ids[n : n + SHORT]]), DynamicCache()),
    }
    found = rates(f"prefill of {SHORT} tokens, tokens/s", take_turns(contenders, ROUNDS // 2), work=SHORT)
    return found["KV Lens"] / found["transformers"]


def plain_read(step_bytes: int) -> Turn:
    """As many bytes as a round's steps read, from 1 GiB of huge pages, with torch's fastest reduction."""
    data = torch.from_numpy(np.ones(2**28, dtype=np.float32))
    whole, rest = divmod(STEPS * step_bytes // 4, len(data))
    return lambda _: [part.sum() for part in [data] * whole + [data[:rest]]]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--gguf-type", choices=("f16", "bf16"), default="f16")
    arguments = parser.parse_args()
    engine = load_engine(arguments.model, "cpu")
    assert engine.name == "compiled", engine.note
    assert unavailable_reason("quanto") is None  # which also spares quanto its C++ build
    print_environment(arguments.model, engine)
    plain = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)

    prefill = prefill_ratio(engine, plain)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        write_gguf(plain, path, arguments.gguf_type)
        short = decode_rates(engine, plain, path, SHORT)
        long = decode_rates(engine, plain, path, LONG)
    packed, llama = (
        long["KV Lens `packed:4`"],
        {name: rate for name, rate in long.items() if "llama.cpp" in name},
    )
    finish(
        [
            Target(
                "`full` at 512 over transformers",
                short["KV Lens `full`"] / short["transformers, DynamicCache"],
                2.8,
            ),
            Target(
                "`packed:4` at 4,096 over transformers with quanto",
                packed / long["transformers, quanto 4-bit"],
                5,
            ),
            Target("`packed:4` at 4,096 over llama.cpp with q4_0", packed / llama["llama.cpp, q4_0"], 2),
            Target("`packed:4` at 4,096 over llama.cpp's fastest", packed / max(llama.values()), 1),
            Target("share of the memory bandwidth at 512", short["KV Lens `full`"] / short[PLAIN_READ], 0.4),
            Target("prefill over transformers", prefill, 0.9),
            Target("attention alone, `packed:4` over float32 SDPA", attention_speedup(engine), 3.5),
            Target("`model.generate`, `packed:4` over DynamicCache", generate_speedup(engine, plain), 1.25),
        ]
    )


if __name__ == "__main__":
    main()
