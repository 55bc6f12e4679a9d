"""Calibration for FP8: the largest key and value in each layer and head, over a set of prompts."""

from collections.abc import Sequence
from pathlib import Path

import torch

from kvlens import presets
from kvlens.caches.layer import our_layers
from kvlens.caches.scales import Calibration, LayerMaxima, model_identity, prompt_digest
from kvlens.engines import Engine, EngineStore
from kvlens.engines.text import encode_prompt
from kvlens.errors import InputError
from kvlens.folders import cache_folder
from kvlens.runs import Progress, Watch, ignore


def calibrate(
    engine: Engine, model: str, prompts: Sequence[str] | None = None, raw: bool = False, watch: Watch = ignore
) -> Calibration:
    """Without `prompts`, the shipped ones are used, cut to the length that the model takes."""
    limit = engine.geometry.max_positions
    if prompts is None:
        encoded = [
            encode_prompt(engine.tokenizer, preset.text, raw, 0, None)[:limit] for preset in presets.prompts()
        ]
    else:
        encoded = [encode_prompt(engine.tokenizer, prompt, raw, 0, limit) for prompt in prompts]
    if not encoded:
        raise InputError("There are no prompts to calibrate on. Give at least one.")

    maxima = {shape.index: torch.zeros(2, shape.kv_heads) for shape in engine.geometry.attention_layers}
    for number, token_ids in enumerate(encoded):

        def report(progress: Progress, done: int = number) -> None:
            stage = f"Calibrating on prompt {done + 1} of {len(encoded)}"
            watch(Progress(stage, (done + (progress.fraction or 0)) / len(encoded)))

        layers = our_layers(engine.prefill(token_ids, report).cache)
        for index, layer in zip(maxima, layers, strict=True):
            seen = torch.stack([states.abs().amax((0, 2, 3)) for states in (layer.keys, layer.values)])
            if not seen.isfinite().all():
                raise InputError(
                    f"Layer {index} gave NaN or infinity on prompt {number + 1}. Check the model's weights."
                )
            maxima[index] = torch.maximum(maxima[index], seen.float().cpu())
    return Calibration(
        model=model,
        identity=model_identity(engine.model),
        prompt_digests=list(map(prompt_digest, encoded)),
        tokens=sum(map(len, encoded)),
        layers={
            index: LayerMaxima(keys=both[0].tolist(), values=both[1].tolist())
            for index, both in maxima.items()
        },
    )


def calibrate_for_app(
    model: str, store: EngineStore, watch: Watch = ignore, device: str = "auto", engine: str = "auto"
) -> Path:
    """Calibrate on the shipped prompts, and save the scales in the user's cache folder."""
    calibration = calibrate(store.get(model, device, engine, watch), model, watch=watch)
    path = cache_folder() / "scales" / f"{calibration.identity}.json"
    calibration.save(path)
    return path
