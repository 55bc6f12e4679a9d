"""The same work for this checkout and for the release. It uses only what both have."""

import json
import sys
import time
from dataclasses import replace
from typing import Any

import torch

import kvlens
from kvlens.engines import EngineStore, Prefill
from kvlens.experiments.compare import compare
from kvlens.runs import CompareSettings

READ_TOKENS = 512


class Work:
    def __init__(self, model: str) -> None:
        self.store, self.model = EngineStore(), model
        self.engine = self.store.get(model, "cpu")
        self.prefill: Prefill
        self._caches: dict[str, Any] = {}

    def read(self, token_ids: list[int]) -> None:
        """A step's work does not depend on what the cache holds, so copies of 512 tokens fill it."""
        self.engine.forget_prefill()
        self.prefill = replace(self.engine.prefill(token_ids[:READ_TOKENS]), token_ids=tuple(token_ids))
        self.engine.forget_prefill()
        for layer in self.prefill.cache.layers:
            copies = len(token_ids) // READ_TOKENS
            layer.keys, layer.values = (part.repeat(1, 1, copies, 1) for part in (layer.keys, layer.values))
            layer.cumulative_length *= copies
        self._caches.clear()

    def fill(self, spec: str) -> None:
        self._caches[spec] = self.engine.fill_cache(kvlens.parse_spec(spec), self.prefill)

    def step(self, spec: str, token_ids: list[int]) -> None:
        for token in token_ids:
            self.engine.step(torch.tensor([token]), self._caches[spec])

    def compare(self, settings: dict[str, Any]) -> tuple[float, list[float | None]]:
        """A column's tokens a second, from the first token to the last, and each lane's measured rate."""
        runs = [(time.perf_counter(), run) for run in compare(CompareSettings(**settings), self.store)]
        (first, _), (last, run) = runs[0], runs[-1]
        tokens = max(len(lane.token_ids) for lane in run.lanes) - 1
        return tokens / (last - first), [lane.decode_tokens_per_s for lane in run.lanes]


if __name__ == "__main__":
    assert kvlens.__file__.startswith(sys.argv[2]), "this is not the release's checkout"
    answers, sys.stdout = sys.stdout, sys.stderr
    work = Work(sys.argv[1])
    for name, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(getattr(work, name)(*arguments)), file=answers, flush=True)
