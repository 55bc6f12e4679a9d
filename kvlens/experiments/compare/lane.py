"""One lane of a comparison while it runs: its cache, its twin and what has been measured."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from kvlens.caches import CacheSpec
from kvlens.caches.layer import our_layers
from kvlens.engines import Engine, Prefill
from kvlens.engines.devices import synchronize
from kvlens.engines.memory import peak_allocated
from kvlens.engines.text import Transcript, token_label
from kvlens.errors import first_line
from kvlens.libraries import collector_paused
from kvlens.measure.answers import contains_answer
from kvlens.measure.divergence import kl_divergence, log_probabilities
from kvlens.measure.statistics import BLOCK_TOKENS, mean_and_error
from kvlens.runs import Candidate, Divergence, Lane, MemorySample, Watch

STEPS_BETWEEN_PEAKS = 32


class LiveLane:
    def __init__(
        self, engine: Engine, spec: CacheSpec, projected_bytes: int | None, answer: str | None
    ) -> None:
        self.engine, self.spec = engine, spec
        self.transcript = Transcript(engine.tokenizer)
        self.cache: Cache | None = None
        # Until the texts part, the lane is its own twin and no second pass is needed.
        self.twin: Cache | None = None
        self.first_divergence: int | None = None
        self.finished = False
        self.error: str | None = None
        self.step_seconds: list[float] = []
        self.memory: list[MemorySample] = []
        self.divergence: list[Divergence] = []
        self._answer = answer
        self._usage: dict[str, object] = {}
        self._notes: list[str] = []

        used = {shape.index: spec.for_layer(shape.index) for shape in engine.geometry.attention_layers}
        self._description = {
            "cache": str(spec),
            "nominal_bits": sum(spec.backend.stored_bits(engine.dtype.itemsize)) / 2,
            "runtime": spec.backend.runtime,
            "layers": [
                str(CacheSpec(used[index])) if index in used else "no KV cache"
                for index in range(engine.geometry.layer_count)
            ],
            "projected_bytes": projected_bytes,
        }

    @contextmanager
    def containing_faults(self) -> Iterator[None]:
        """A lane that fails says so in its own column, and the others go on."""
        try:
            yield
        except Exception as error:  # a backend's library can fail in any way
            self.error = f"Failed after {len(self.transcript.token_ids)} tokens: {first_line(error)}"
            self.finished = True
            self.release()

    def start(self, engine: Engine, prefill: Prefill, watch: Watch) -> None:
        if engine is not self.engine:
            self.engine, self._description["runtime"] = engine, engine.name
        backends = dict.fromkeys(
            self.spec.for_layer(at.index) for at in self.engine.geometry.attention_layers
        )
        self._notes = list(dict.fromkeys(note for each in backends for note in each.notes(prefill.token_ids)))
        self.cache = self.engine.fill_cache(self.spec, prefill, watch)
        self._measure_cache(None)

    def release(self) -> None:
        self.cache = self.twin = None

    def step(self, is_last: bool) -> Tensor:
        """Feed the lane its own last token, timed. Returns the next log-probabilities."""
        engine, cache = self.engine, self.cache
        token = torch.tensor(self.transcript.token_ids[-1:], device=engine.device)
        sampled = is_last or len(self.step_seconds) % STEPS_BETWEEN_PEAKS == 0
        peak = self._peak_of_next_step() if sampled or self._flushes_next() else None
        with collector_paused():
            synchronize(engine.device)
            started = time.perf_counter()
            logits = engine.step(token, cache)
            synchronize(engine.device)
            seconds = time.perf_counter() - started
        log_probs = log_probabilities(logits[0])
        self.step_seconds.append(seconds)
        self._measure_cache(peak)
        return log_probs

    def _flushes_next(self) -> bool:
        return self.engine.steps_until_flush(self.cache) == 1

    def _peak_of_next_step(self) -> int | None:
        """On a copy, so that profiling is not timed. The first is also the lane's warm-up."""
        engine, token = self.engine, torch.tensor(self.transcript.token_ids[-1:])
        if engine.measures_peak:
            return peak_allocated(lambda: engine.step(token, engine.copy_cache(self.cache)), engine.device)
        if not self.step_seconds:
            engine.step(token, engine.copy_cache(self.cache))
        return None

    def measure_final_peak(self) -> None:
        """An end-of-text token comes unannounced, so the step after it stands in for the last."""
        if self.memory[-1].peak_bytes is None and not self._flushes_next():
            self.memory[-1] = self.memory[-1].model_copy(update={"peak_bytes": self._peak_of_next_step()})

    def step_twin(self, reference_token: int) -> Tensor:
        return log_probabilities(self.engine.step(torch.tensor([reference_token]), self.twin)[0])

    def part_from_reference(self, index: int) -> None:
        """The cache still holds only the reference's tokens, so a copy of it is the twin."""
        self.first_divergence = index
        self.twin = self.engine.copy_cache(self.cache)

    def twin_holds_codes(self) -> bool:
        return any(
            layer.quantized_tokens for layer in our_layers(self.cache if self.twin is None else self.twin)
        )

    def record_divergence(
        self, index: int, reference: Tensor, twin: Tensor, reference_token: int, read_codes: bool
    ) -> None:
        self.divergence.append(
            Divergence(
                index=index,
                kl=float(kl_divergence(reference, twin)),
                agrees=int(reference.argmax()) == int(twin.argmax()),
                probability_change=float(twin[reference_token].exp() - reference[reference_token].exp()),
                read_codes=read_codes,
                top=top_candidates(self.engine, twin),
            )
        )

    def _measure_cache(self, peak: int | None) -> None:
        usage, geometry = self.engine.usage(self.cache), self.engine.geometry
        # A hybrid model's recurrent state is the same beside any cache, a 16-bit one included.
        baseline = 2 * geometry.values_cached(usage.cached_tokens) + usage.state_bytes
        self.memory.append(
            MemorySample(
                tokens=usage.cached_tokens,
                cache_bytes=usage.cache_bytes,
                bytes_16_bit=baseline,
                peak_bytes=peak,
            )
        )
        self._usage = usage.figures(geometry) | {"bytes_16_bit": baseline}

    def snapshot(self, is_reference: bool) -> Lane:
        transcript, seconds = self.transcript, sum(self.step_seconds)
        kl_mean, kl_error = mean_and_error([step.kl for step in self.divergence], BLOCK_TOKENS)
        agreement, _ = mean_and_error([float(step.agrees) for step in self.divergence])
        if is_reference:
            kl_mean, kl_error, agreement = 0.0, 0.0, 1.0
        return Lane.model_validate(
            {
                **self._description,
                **self._usage,
                "notes": self._notes,
                "error": self.error,
                "finished": self.finished,
                "text": transcript.text,
                "token_ids": transcript.token_ids,
                "pieces": transcript.pieces,
                "first_divergence": self.first_divergence,
                "answer_found": None
                if self._answer is None
                else contains_answer(transcript.text, self._answer),
                "peak_bytes": max((at.peak_bytes for at in self.memory if at.peak_bytes), default=None),
                "memory": self.memory,
                "step_seconds": self.step_seconds,
                "decode_tokens_per_s": len(self.step_seconds) / seconds if seconds else None,
                "divergence": self.divergence,
                "kl_mean": kl_mean,
                "kl_standard_error": kl_error,
                "top1_agreement": agreement,
            }
        )


def top_candidates(engine: Engine, log_probs: Tensor) -> list[Candidate]:
    best = log_probs.topk(min(5, len(log_probs)))
    labels = [token_label(engine.tokenizer, token) for token in best.indices.tolist()]
    return list(zip(labels, best.values.exp().tolist(), strict=True))
