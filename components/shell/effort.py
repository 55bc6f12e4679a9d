"""Roughly how long a run takes, which decides where a ZeroGPU Space runs it and for how long it asks."""

from typing import NamedTuple

from kvlens.experiments.sweep.grid import caches_of
from kvlens.runs import CompareSettings
from kvlens.runs.base import Record
from kvlens.runs.bench import BenchSettings
from kvlens.runs.growth import GrowthSettings
from kvlens.runs.recall import DEFAULT_LENGTHS, RecallSettings
from kvlens.runs.sweep import USUAL_PROMPTS, SweepSettings
from kvlens.runs.tune import TuneSettings

BYTES_A_TOKEN = 4
STEPS_TO_TIME_A_CACHE, STEPS_OF_A_REPLY, STEPS_OF_AN_ANSWER, PASSES_TO_TUNE = 32, 40, 8, 12


class Pace(NamedTuple):
    """Seconds: a fixed part, and one for each billion parameters."""

    loading: tuple[float, float]
    token: tuple[float, float]  # that is read in one pass with many others
    step: tuple[float, float]


CPU = Pace(loading=(0, 0), token=(0, 0.015), step=(0.015, 0.1))  # about what two cores do
GPU = Pace(loading=(8, 2), token=(0.0001, 0.00005), step=(0.03, 0.002))  # assumed; a step waits for Python


class Effort(NamedTuple):
    tokens: int
    steps: int

    def seconds(self, pace: Pace, parameters: int) -> float:
        loading, token, step = (fixed + rate * parameters / 1e9 for fixed, rate in pace)
        return loading + self.tokens * token + self.steps * step


def effort_of(settings: Record) -> Effort:
    match settings:
        case CompareSettings():  # each lane but the reference has a twin
            said = settings.model_dump_json(include={"system", "history", "prompt", "follow_ups"})
            replies = (1 + len(settings.follow_ups)) * (2 * len(settings.caches) + 1)
            return Effort(_tokens_in(said), replies * settings.max_new_tokens)
        case GrowthSettings():
            return Effort(_tokens_in(settings.prompt), len(settings.batches) * len(settings.caches))
        case SweepSettings():
            caches = len(caches_of(settings))
            texts = settings.count or len(settings.prompts or ()) or USUAL_PROMPTS
            tokens = texts * (settings.prompt_tokens + caches * settings.scored_tokens)
            steps = settings.speed * STEPS_TO_TIME_A_CACHE + settings.outcomes * texts * STEPS_OF_A_REPLY
            return Effort(tokens, caches * steps)
        case BenchSettings():
            rows = len(settings.caches) * (1 + settings.reuse_cache + len(settings.bucket_size))
            passes = rows * (settings.repeats + 2)  # one warms up, and one measures memory
            tokens = sum(workload.context * workload.batch for workload in settings.workloads)
            return Effort(passes * tokens, passes * sum(workload.output for workload in settings.workloads))
        case RecallSettings():
            lengths = settings.lengths or DEFAULT_LENGTHS
            answers = settings.texts * len(lengths) * len(settings.depths) * (len(settings.caches) + 1)
            return Effort(settings.texts * sum(lengths), answers * STEPS_OF_AN_ANSWER)
        case TuneSettings():
            return Effort(
                settings.texts * (settings.prompt_tokens + PASSES_TO_TUNE * settings.scored_tokens), 0
            )
    return Effort(0, 0)  # Inside, whose next look reuses the prefill that the CPU keeps


def _tokens_in(prompt: str) -> int:
    return len(prompt.encode(errors="replace")) // BYTES_A_TOKEN
