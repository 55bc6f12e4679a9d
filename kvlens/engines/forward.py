"""The engine that runs any model, on any device, through transformers' forward pass."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from kvlens.caches import CacheSpec, make_cache
from kvlens.caches.build import fill_layer, make_exact_cache
from kvlens.caches.feeding import call_model
from kvlens.engines.devices import hardware_name, installed_versions, synchronize
from kvlens.engines.protocol import Engine, Prefill
from kvlens.errors import InputError, first_line
from kvlens.geometry import Geometry
from kvlens.libraries import collector_paused
from kvlens.runs import Environment, Progress, Watch, ignore


class TransformersEngine(Engine):
    name = "transformers"

    def __init__(self, model: Any, tokenizer: Any, note: str = "") -> None:
        self.model, self.tokenizer, self.note = model.eval().requires_grad_(False), tokenizer, note
        self.geometry = Geometry.from_config(model.config)
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self._last_prefill: Prefill | None = None

    @torch.no_grad()
    def step(self, tokens: Tensor, cache: Cache) -> Tensor:
        return call_model(self.model, tokens[:, None].to(self.device), cache)[:, -1]

    @torch.no_grad()
    def feed(self, tokens: Tensor, cache: Cache) -> Tensor:
        """tokens [batch, count], through the forward pass -> the next logits [batch, vocabulary]."""
        return call_model(self.model, tokens.to(self.device), cache)[:, -1]

    def prepare(self, positions: int) -> None:
        """Build now whatever steps up to this position would build and keep, so that no lane pays for it."""

    def step_name(self, batch: int) -> str:
        """The engine that really takes a step of this many sequences."""
        return self.name

    @torch.no_grad()
    def prefill(self, token_ids: list[int], watch: Watch = ignore) -> Prefill:
        last = self._last_prefill
        if last is not None and last.token_ids == tuple(token_ids):
            return replace(last, reused=True)
        self._last_prefill = last = None
        cache = make_exact_cache(self.model.config)
        # One pass, as `generate` makes: chunks would round differently, and a 2-bit cache magnifies that.
        with collector_paused(), self._reporting(watch, f"Reading the prompt ({len(token_ids):,} tokens)"):
            started = time.perf_counter()
            try:
                logits = call_model(self.model, torch.tensor([token_ids], device=self.device), cache)[0, -1]
            except (RuntimeError, IndexError, MemoryError) as error:
                raise InputError(
                    f"The model could not read the prompt ({first_line(error)}). "
                    "Try a shorter one, and check that the tokenizer is the model's own."
                ) from error
            synchronize(self.device)
            seconds = time.perf_counter() - started
        self._last_prefill = Prefill(tuple(token_ids), logits, cache, seconds)
        return self._last_prefill

    def forget_prefill(self) -> None:
        self._last_prefill = None

    @torch.no_grad()
    def fill_cache(self, spec: CacheSpec, prefill: Prefill, watch: Watch = ignore) -> Cache:
        cache = make_cache(spec, self.model)
        for index, (layer, exact) in enumerate(zip(cache.layers, prefill.cache.layers, strict=True)):
            watch(Progress(f"Storing the prompt in {spec}", index / len(cache.layers)))
            cache.layers[index] = fill_layer(layer, exact)
        return cache

    @contextmanager
    def _reporting(self, watch: Watch, stage: str) -> Iterator[None]:
        """Report before each module that has weights, which also gives Stop its chance."""
        modules = [
            module
            for module in self.model.modules()
            if next(module.parameters(recurse=False), None) is not None
        ]
        with ExitStack() as hooks:
            for index, module in enumerate(modules):
                progress = Progress(
                    stage, index * self.geometry.layer_count // len(modules) / self.geometry.layer_count
                )
                hooks.enter_context(
                    module.register_forward_pre_hook(lambda *_, progress=progress: watch(progress))
                )
            yield

    @property
    def stop_tokens(self) -> set[int]:
        found = self.model.generation_config.eos_token_id
        return set(found) if isinstance(found, list | tuple) else set() if found is None else {found}

    @property
    def weight_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.model.parameters())

    def environment(self) -> Environment:
        return Environment(
            hardware=hardware_name(self.device),
            device=self.device.type,
            threads=torch.get_num_threads(),
            dtype=str(self.dtype).removeprefix("torch."),
            engine=self.name,
            engine_note=self.note,
            weight_bytes=self.weight_bytes,
            versions=installed_versions(),
        )
