"""KL against measured bytes: a 1,024-token prefix, then 256 tokens through the real cache."""

import argparse
import json
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import torch

from benchmarks.common import SMALL, Target, finish, passages, print_environment, print_table, tokens_of
from benchmarks.transplants import plant_key_outliers, transplant
from kvlens import cache_bytes, parse_spec
from kvlens.caches.feeding import logits_as_decoded
from kvlens.caches.scales import model_identity
from kvlens.calibration.maxima import calibrate
from kvlens.engines import Prefill, TransformersEngine, load_engine
from kvlens.folders import cache_folder
from kvlens.measure.divergence import kl_divergence, log_probabilities

PREFIX, SCORED, SIZED_AT = 1024, 256, 4096
SPECS = [
    *("packed:8", "packed:4", "packed:k4v2", "packed:3", "packed:2"),
    *("quanto:4", "quanto:2", "quanto:4,axis_key=-1", "quanto:2,axis_key=-1"),
    *("hqq:4", "hqq:3", "hqq:2", "fp8", "fp8,scales=unit"),
]
INGREDIENTS = [
    *(
        f"packed:2,{off}"
        for off in ("keys=token", "mix=off", "refit=off", "rotate=off", "sinks=0", "window=0")
    ),
    "packed:3,layer_bits=0-9:4+20-29:2",
    "packed:3,layer_bits=0-9:2+20-29:4",
]


def mean_kls(engine: TransformersEngine, specs: list[str]) -> dict[str, list[float]]:
    """One mean for each passage."""
    means: dict[str, list[float]] = {spec: [] for spec in specs}
    for text in passages():
        token_ids = tokens_of(engine, text, PREFIX + SCORED)
        prefill, scored = engine.prefill(token_ids[:PREFIX]), torch.tensor([token_ids[PREFIX:]])
        exact = distributions(engine, "full", prefill, scored)
        for spec in specs:
            means[spec].append(
                float(kl_divergence(exact, distributions(engine, spec, prefill, scored)).mean())
            )
    return means


def distributions(
    engine: TransformersEngine, spec: str, prefill: Prefill, tokens: torch.Tensor
) -> torch.Tensor:
    return log_probabilities(
        logits_as_decoded(engine.model, tokens, engine.fill_cache(parse_spec(spec), prefill))
    )


def bits_per_value(engine: TransformersEngine, specs: list[str]) -> dict[str, float]:
    prefill = engine.prefill(tokens_of(engine, passages()[0], SIZED_AT))
    values = engine.geometry.values_cached(SIZED_AT)
    return {spec: 8 * cache_bytes(engine.fill_cache(parse_spec(spec), prefill)) / values for spec in specs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument(
        "--ingredients", action="store_true", help="also switch off each of packed's ingredients"
    )
    parser.add_argument("--json", type=Path, help="save the points for benchmarks.plot_quality")
    arguments = parser.parse_args()
    engine = load_engine(arguments.model, "cpu", "transformers")
    print_environment(arguments.model, engine)

    scales = cache_folder() / "scales" / f"{model_identity(engine.model)}-benchmark.json"
    calibrate(engine, arguments.model, [topics["types"][:6000]]).save(scales)
    specs = [*SPECS, f'fp8,scales="{scales}"', *(INGREDIENTS if arguments.ingredients else [])]
    per_passage, bits = mean_kls(engine, specs), bits_per_value(engine, specs)
    kl = {spec: statistics.fmean(means) for spec, means in per_passage.items()}
    labels = {spec: spec.replace(f'"{scales}"', "FILE") for spec in specs}
    errors = {spec: statistics.stdev(means) / len(means) ** 0.5 for spec, means in per_passage.items()}
    print_table(
        ["cache", "bits per value", "mean KL ± standard error"],
        [
            [f"`{labels[spec]}`", f"{bits[spec]:.2f}", f"{kl[spec]:.3g} ± {errors[spec]:.2g}"]
            for spec in specs
        ],
    )
    if arguments.json:
        points = [
            {"cache": labels[spec], "bits": bits[spec], "kl": kl[spec]}
            for spec in specs
            if spec not in INGREDIENTS
        ]
        arguments.json.write_text(json.dumps({"model": arguments.model, "points": points}))

    with_outliers = TransformersEngine(
        plant_key_outliers(transplant("qwen2", arguments.model)), engine.tokenizer
    )
    outlier_kl = {
        spec: statistics.fmean(means)
        for spec, means in mean_kls(with_outliers, ["packed:4", "quanto:4"]).items()
    }
    print_table(
        ["cache", "mean KL with key outliers"], [[spec, f"{value:.3g}"] for spec, value in outlier_kl.items()]
    )
    stock = {width: min(kl[f"quanto:{width}"], kl[f"hqq:{width}"]) for width in (4, 2)}
    finish(
        [
            Target("KL of the better stock 4-bit cache over `packed:4`'s", stock[4] / kl["packed:4"], 3),
            Target("KL of the better stock 2-bit cache over `packed:2`'s", stock[2] / kl["packed:2"], 12),
            Target(
                "bits over the nominal width, at most",
                max(bits[f"packed:{n}"] - n for n in (2, 3, 4, 8)),
                1.2,
                True,
            ),
            Target(
                "KL of `packed:4` with key outliers over without",
                outlier_kl["packed:4"] / kl["packed:4"],
                2,
                True,
            ),
        ]
    )


if __name__ == "__main__":
    main()
