"""Compare: the reference and some lanes write from one prompt, a token at a time."""

from collections.abc import Generator

from torch import Tensor

from kvlens.caches import CacheSpec, parse_spec, predict_bytes
from kvlens.caches.backend import Workload
from kvlens.caches.layer import our_layers
from kvlens.caches.spec import parse_lane
from kvlens.engines import EngineStore, ModelEngine
from kvlens.engines.devices import available_bytes
from kvlens.engines.runtimes import engine_for
from kvlens.engines.store import COMPILING
from kvlens.engines.text import check_prompt, encode_prompt
from kvlens.errors import InputError
from kvlens.experiments.compare.lane import LiveLane, top_candidates
from kvlens.experiments.compare.stepping import step_all
from kvlens.geometry import Geometry, LayerShape
from kvlens.kernels.attention import fused_kernel
from kvlens.measure.divergence import Sampler, log_probabilities
from kvlens.measure.sizes import long_text_size
from kvlens.runs import CompareRun, CompareSettings, Watch, ignore
from kvlens.units import format_bytes

REFERENCE = parse_spec("full")
PROJECTION, PROJECTED_TOKENS = "Mistral-7B at 32,000 tokens", 32_000
MISTRAL_7B = Geometry(  # Instruct v0.2 and later, which have no sliding window
    layer_count=32,
    attention_layers=tuple(LayerShape(index, kv_heads=8, key_dim=128, value_dim=128) for index in range(32)),
    stateful_layers=0,
    max_positions=32_768,
    latent=False,
)


def compare(
    settings: CompareSettings, store: EngineStore, watch: Watch = ignore
) -> Generator[CompareRun, None, None]:
    """Yields the run after each token. All bad input is refused before the first."""
    specs = [REFERENCE, *map(parse_lane, settings.caches)]
    check_prompt(settings.prompt)
    engine = store.get_any(settings.model, settings.device, settings.engine, watch)
    geometry, length = engine.geometry, settings.max_new_tokens
    prompt_ids = encode_prompt(
        engine.tokenizer, settings.prompt, settings.raw, length, geometry.max_positions
    )
    for spec in specs:
        engine.check_cache(spec, Workload(1, len(prompt_ids), length - 1))
    _check_fit(engine, specs, len(prompt_ids) + length)

    engine.prepare(len(prompt_ids) + length)
    prefill = engine.prefill(prompt_ids, watch)
    lanes = [LiveLane(engine, spec, _projected_bytes(spec), settings.expected_answer) for spec in specs]
    reference = lanes[0]
    sampler = Sampler(settings.temperature, settings.seed)
    stop_tokens = set() if settings.ignore_eos else engine.stop_tokens
    try:
        log_probs = log_probabilities(prefill.logits)
    except FloatingPointError as error:
        raise InputError(f"Before any cache was used, {error}. Check the model's weights.") from error
    run = CompareRun(
        environment=engine.environment(),
        settings=settings,
        prompt_tokens=len(prompt_ids),
        prefill_seconds=prefill.seconds,
        prefill_reused=prefill.reused,
        projection=PROJECTION,
        long_text_tokens=long_text_size(REFERENCE, geometry, engine.dtype.itemsize)[0],
        projection_bytes_16_bit=2 * MISTRAL_7B.values_cached(PROJECTED_TOKENS),
        lanes=[reference.snapshot(True)],
    )
    reference_top = []

    def write(lane: LiveLane, log_probs: Tensor) -> None:
        token = sampler.choose(log_probs)
        lane.transcript.add(token)
        lane.finished = token in stop_tokens or len(lane.transcript.token_ids) == length
        if lane is reference:
            reference_top.append(top_candidates(engine, log_probs))

    def snapshot(status: str = "running") -> CompareRun:
        columns = [lane.snapshot(lane is reference) for lane in lanes]
        return run.model_copy(
            update={"lanes": columns, "reference_top": list(reference_top), "status": status}
        )

    def advance(index: int) -> None:
        """Write token `index`, and score each twin against the reference's distribution."""
        stepped = step_all(lanes, settings.timing == "every-step", is_last=index == length - 1)
        expected = stepped[reference].own if reference in stepped else None
        for lane, step in stepped.items():
            with lane.containing_faults():
                if step.own is not None:
                    write(lane, step.own)
                    if lane.finished:
                        lane.measure_final_peak()
                if lane is not reference and expected is not None and step.twin is not None:
                    chosen = reference.transcript.token_ids[index]
                    lane.record_divergence(index, expected, step.twin, chosen, step.read_codes)
                    if lane.first_divergence is None and lane.transcript.token_ids[index] != chosen:
                        lane.part_from_reference(index)

    try:
        for lane in lanes:
            write(lane, log_probs)
        yield snapshot()
        for lane in lanes:
            with lane.containing_faults():
                lane.start(engine_for(settings.model, engine, lane.spec, watch), prefill, watch)
        if any(layer.is_fused for lane in lanes if lane.cache for layer in our_layers(lane.cache.real())):
            watch(COMPILING)
            fused_kernel(engine.device)

        for index in range(1, length):
            if all(lane.finished for lane in lanes):
                break
            sampler.next_step()
            advance(index)
            yield snapshot()
        yield snapshot("done")
    finally:
        for lane in lanes:
            lane.release()


def _projected_bytes(spec: CacheSpec) -> int | None:
    """As a GPU would hold it, with 16-bit arithmetic. A choice of layers does not carry over."""
    if spec.named_layers or spec == REFERENCE:
        return None
    return predict_bytes(spec, MISTRAL_7B, PROJECTED_TOKENS, itemsize=2)


def _check_fit(engine: ModelEngine, specs: list[CacheSpec], tokens: int) -> None:
    # Each lane may get a twin, and the reference's share stands for the prefill. One more copy is for a peak.
    sizes = [predict_bytes(spec, engine.geometry, tokens, itemsize=engine.dtype.itemsize) for spec in specs]
    need = 2 * sum(sizes) + max(sizes)
    if engine.takes_shortcuts:  # a float32 copy for the reference, and for each stock cache and its twin
        need += sizes[0] * (1 + 2 * sum(spec.backend.requantizes_every is not None for spec in specs))
    if need > (available := available_bytes(engine.device)):
        raise InputError(
            f"These caches will not fit: they need {format_bytes(need)}; {format_bytes(available)} is free. "
            "Use a shorter prompt, fewer lanes or a smaller bucket."
        )
