"""Will it fit? Arithmetic on a model's geometry: no weights are read and no cache is made."""

from typing import Literal

from kvlens.caches import CacheSpec, check_cache, parse_spec, unavailable_reason
from kvlens.caches.backend import Workload
from kvlens.errors import InputError
from kvlens.measure.sizes import Sizer
from kvlens.plan.facts import ModelFacts
from kvlens.runs.plan import MAX_COUNT, WEIGHT_BITS, Plan, PlanResult, PlanSettings, Point
from kvlens.units import ceil_div

CURVE_POINTS = 32
USUAL_POSITIONS = 2**17  # where the charts end for a model that states no limit


def plan(model: ModelFacts, settings: PlanSettings, leave_out_refused: bool = False) -> Plan:
    """A spec that the model can never use is an InputError, or with `leave_out_refused` a note."""
    geometry, specs, notes = model.geometry, [], list(model.notes)
    asked, cache_is_known = list(map(parse_spec, settings.caches)), bool(geometry.attention_layers)
    for spec in asked if cache_is_known else []:
        if (reason := _refusal(spec, model)) is None:
            specs.append(spec)
        elif leave_out_refused:
            notes.append(f"{spec} is left out. {reason}")
        else:
            raise InputError(reason)
    if cache_is_known and not specs:
        specs = [parse_spec("full")]
    if geometry.max_positions and settings.tokens > geometry.max_positions:
        notes.append(
            f"{settings.tokens:,} tokens are more than the model's limit of {geometry.max_positions:,} "
            "positions. The bytes are right, but the model cannot be used at that length as it is."
        )
    weights = {bits: ceil_div(model.parameters * bits, 8) for bits in WEIGHT_BITS}
    stored = model.stored_weights if settings.weights_as_stored else None
    weight_bytes = stored.bytes if stored else weights[settings.weight_bits]
    in_streams = sum(stream.values(settings.tokens) for stream in model.streams)
    a_token = geometry.values_cached(1) + sum(each.values(1) // each.every for each in model.streams)
    baseline = 2 * (geometry.values_cached(settings.tokens) + in_streams) + model.state_bytes.get(2, 0)
    return Plan(
        model=model.name,
        settings=settings,
        parameters=model.parameters,
        max_positions=geometry.max_positions,
        weight_bytes=weight_bytes,
        weight_format=stored.format if stored else "",
        weight_bytes_by_bits=weights,
        usable_bytes=settings.usable_bytes,
        bytes_per_token_16_bit=2 * a_token or None,
        bytes_16_bit=settings.batch * baseline or None,
        latent=geometry.latent,
        streams=list(model.streams),
        results=[_result(spec, model, settings, weight_bytes) for spec in specs],
        notes=notes,
    )


def _result(spec: CacheSpec, model: ModelFacts, settings: PlanSettings, weight_bytes: int) -> PlanResult:
    geometry, tokens, batch = model.geometry, settings.tokens, settings.batch
    sizer = Sizer(
        spec, geometry, settings.itemsize, model.state_bytes.get(settings.itemsize, 0), model.streams
    )
    room = settings.usable_bytes - weight_bytes
    size, state = sizer.cache_bytes(tokens, batch), batch * sizer.state_bytes
    streams = batch * sizer.stream_bytes(tokens)
    limit = min(geometry.max_positions or MAX_COUNT, MAX_COUNT)
    longest = sizer.longest_context(batch, room, limit)
    limited_by: Literal["memory", "positions", "nothing"] = (
        "memory" if longest < limit else "positions" if geometry.max_positions else "nothing"
    )
    missing = _missing_library(spec)
    return PlanResult(
        cache=str(spec),
        cache_bytes=size,
        state_bytes=state,
        stream_bytes=streams,
        bytes_per_token=size / (tokens * batch),
        bits_per_value=8 * (size - state - streams) / geometry.values_cached(tokens, batch),
        total_bytes=weight_bytes + size,
        fits=size <= room,
        longest_context=None if limited_by == "nothing" else longest,
        limited_by=limited_by,
        largest_batch=sizer.largest_batch(tokens, room),
        problem=_problem(spec, model, Workload(batch, tokens)),
        notes=[*spec.backend.notes(), *([f"Planned, but {missing}"] if missing else [])],
        terms=list(sizer.terms(tokens, batch)),
        curve=[
            Point(
                tokens=length,
                cache_bytes=sizer.cache_bytes(length, batch),
                largest_batch=sizer.largest_batch(length, room),
            )
            for length in _curve_lengths(model, tokens)
        ],
    )


def _curve_lengths(model: ModelFacts, tokens: int) -> list[int]:
    """Even steps and doublings, for a linear and a logarithmic axis, and the bend at each window."""
    end = max(min(model.geometry.max_positions or USUAL_POSITIONS, MAX_COUNT), tokens)
    lengths = {ceil_div(end * step, CURVE_POINTS) for step in range(1, CURVE_POINTS + 1)}
    lengths |= {2**power for power in range(end.bit_length())}
    lengths |= {shape.tokens_needed(end) for shape in model.geometry.attention_layers}
    return sorted(lengths | {tokens})


def _missing_library(spec: CacheSpec) -> str | None:
    return unavailable_reason(spec.backend.name) if spec.backend.needs_library() else None


def _refusal(spec: CacheSpec, model: ModelFacts) -> str | None:
    """Why the model cannot use this spec at any length. What is installed here has no part in that."""
    if min(spec.backend.bits) < 16 and any(stream.every > 1 for stream in model.streams):
        return "Most of this model's cache is compressed entries, which KV Lens plans only unquantized."
    try:
        check_cache(spec, model.geometry)
    except InputError as error:
        if str(error) != _missing_library(spec):
            return str(error)
    return None


def _problem(spec: CacheSpec, model: ModelFacts, workload: Workload) -> str | None:
    if _missing_library(spec):  # check_cache would stop at that
        layers = model.geometry.attention_layers
        obstacles = (
            spec.for_layer(shape.index, model.geometry).obstacle(shape, workload) for shape in layers
        )
        return next((f"{spec} cannot run here: {found}." for found in obstacles if found), None)
    try:
        check_cache(spec, model.geometry, workload)
    except InputError as error:
        return str(error)
    return None
