"""The part of a sweep that needs the model. It runs here, or on each worker of a Dask cluster."""

import platform
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from kvlens.caches import CacheSpec, parse_spec, predict_bytes
from kvlens.caches.deployment import deployment
from kvlens.engines import TransformersEngine
from kvlens.engines.devices import available_bytes
from kvlens.errors import InputError, first_line
from kvlens.experiments.sweep.cells import Cell, digest, engine_identity, spec_identity
from kvlens.experiments.sweep.grid import caches_of
from kvlens.experiments.sweep.passages import Passages, cut_passages
from kvlens.experiments.sweep.size import mean_size
from kvlens.measure.scoring import Reference, read_reference, score
from kvlens.measure.timing import time_decoding
from kvlens.runs import Environment, Watch
from kvlens.runs.sweep import SweepSettings
from kvlens.runs.sweep.rows import REFERENCE, Row, Speed
from kvlens.units import format_bytes

EXCERPT_CHARACTERS = 60


class CellOrder(NamedTuple):
    """One cell to measure."""

    spec: str
    prompt: int
    token_ids: list[int]
    prefix: int
    key: str


class Failure(NamedTuple):
    """It fails one cache's row, and no other."""

    reason: str


@dataclass(frozen=True)
class Schedule:
    environment: Environment
    machine: str
    passages: Passages
    excerpts: list[str]
    rows: list[Row]  # without figures
    identities: dict[str, str]  # by spec: of the engine and the spec together

    def jobs(self, prompt: int) -> Iterator[CellOrder]:
        token_ids, prefix = self.passages.token_ids[prompt], self.passages.prefix
        passage = digest(token_ids, prefix)
        for spec, identity in self.identities.items():
            yield CellOrder(spec, prompt, token_ids, prefix, digest(identity, passage))


class Worker:
    def __init__(self, engine: TransformersEngine, watch: Watch) -> None:
        self._engine, self._watch = engine, watch
        self._environment = where = engine.environment()
        self._hardware = f"{where.hardware} ({where.threads} threads, {where.dtype}, {where.engine} engine)"
        self._machine = digest(platform.node(), self._hardware)
        self._size = cache(partial(mean_size, engine, watch=watch))
        self._last: tuple[tuple[list[int], int], Reference] | None = None

    def plan(self, settings: SweepSettings) -> Schedule:
        engine, asked = self._engine, settings.prompt_tokens + settings.scored_tokens
        if (most := engine.geometry.max_positions) and asked > most:
            raise InputError(
                f"{settings.prompt_tokens:,} prompt tokens and {settings.scored_tokens:,} scored are over "
                f"the {most:,} that this model takes. Ask for fewer."
            )
        passages, specs = cut_passages(engine.tokenizer, settings, self._watch), caches_of(settings)
        vocabulary = engine.model.config.get_text_config(decoder=True).vocab_size
        distributions = 8 * passages.scored * vocabulary
        self._check_fit(parse_spec(REFERENCE), passages.prefix + passages.scored, distributions)
        beginnings = (
            engine.tokenizer.decode(ids[:64], skip_special_tokens=True) for ids in passages.token_ids
        )
        return Schedule(
            self._environment,
            self._machine,
            passages,
            [" ".join(text.split())[:EXCERPT_CHARACTERS] for text in beginnings],
            [self._describe(parse_spec(spec), passages) for spec in specs],
            {spec: self._identity(spec) for spec in specs},
        )

    def score(self, job: CellOrder) -> Cell | Failure:
        reference, spec = self._reference(job), parse_spec(job.spec)
        try:
            self._check_fit(spec, len(job.token_ids))
            scores = score(self._engine, reference, spec, self._watch)
            held, bits = self._size(spec, job.prefix, len(scores.kl))
            return Cell(
                kl=scores.kl.tolist(),
                log_prob=scores.log_prob.mean(),
                reference_log_prob=reference.log_prob.mean(),
                probability_change=scores.probability_change.mean(),
                squared_probability_change=np.square(scores.probability_change).mean(),
                top1_agreement=scores.agrees.mean(),
                share_reading_codes=scores.tokens_reading_codes / len(scores.kl),
                cache_bytes=held,
                bits_per_value=bits,
            )
        except InputError as error:
            return Failure(str(error))
        except Exception as error:  # a backend's library can fail in any way
            return Failure(f"Failed on prompt {job.prompt + 1}: {first_line(error)}")

    def time(self, job: CellOrder) -> Speed | Failure:
        self._check_key(job)
        prefill = self._engine.prefill(job.token_ids[: job.prefix], self._watch)
        try:
            timing = time_decoding(self._engine, parse_spec(job.spec), prefill, self._watch)
        except Exception as error:
            return Failure(f"Its speed could not be timed: {first_line(error)}")
        rate = timing.decode_tokens_per_s
        return Speed(
            machine=self._machine, hardware=self._hardware, decode_tokens_per_s=rate, **asdict(timing)
        )

    def _reference(self, job: CellOrder) -> Reference:
        self._check_key(job)
        passage = job.token_ids, job.prefix
        if self._last is None or self._last[0] != passage:
            self._last = None  # so that two are never held at once
            self._last = passage, read_reference(self._engine, *passage, self._watch)
        return self._last[1]

    def _identity(self, spec: str) -> str:
        return digest(engine_identity(self._engine, self._watch), spec_identity(spec))

    def _check_key(self, job: CellOrder) -> None:
        if job.key != digest(self._identity(job.spec), digest(job.token_ids, job.prefix)):
            raise InputError(
                "The weights, scales, kind of device or installed versions are not those the sweep began "
                "with. Make them the same on every worker, and run it again."
            )

    def _describe(self, spec: CacheSpec, passages: Passages) -> Row:
        backend, deployed = spec.backend, deployment(spec, self._engine.geometry)
        widths = backend.stored_bits(self._engine.dtype.itemsize)
        said_by_flags = alone.note() if (alone := deployment(CacheSpec(backend))) else None
        notes = dict.fromkeys(
            note for ids in passages.token_ids for note in backend.notes(ids[: passages.prefix])
        )
        return Row(
            cache=str(spec),
            backend=backend.name,
            key_bits=widths[0],
            value_bits=widths[1],
            runtime=deployed.runtime if deployed else None,
            flags=deployed.flags if deployed else "",
            notes=[note for note in notes if note != said_by_flags],
        )

    def _check_fit(self, spec: CacheSpec, tokens: int, beside: int = 0) -> None:
        engine = self._engine
        need = beside + 2 * predict_bytes(spec, engine.geometry, tokens, itemsize=engine.dtype.itemsize)
        if need > (available := available_bytes(engine.device)):
            raise InputError(
                f"{spec} will not fit: scoring it needs {format_bytes(need)}, and {format_bytes(available)} "
                "is free. Use fewer tokens, or a smaller bucket."
            )
