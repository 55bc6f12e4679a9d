"""The lanes of a bench: each cache as it was given, and again with each change that was asked for."""

from dataclasses import dataclass, replace
from itertools import product

from kvlens.caches import CacheSpec, parse_spec
from kvlens.caches.layer import Layer
from kvlens.errors import InputError
from kvlens.geometry import LayerShape
from kvlens.runs.bench import BenchSettings


@dataclass(frozen=True)
class BenchLane:
    spec: CacheSpec
    reuse: bool = False
    before: CacheSpec | None = None  # the lane that it is a change of


def lanes_of(settings: BenchSettings, shape: LayerShape) -> tuple[list[BenchLane], list[str]]:
    """The lanes, and a note on each change that a backend cannot make."""
    given = list(dict.fromkeys(map(parse_spec, settings.caches)))
    lanes: dict[tuple[CacheSpec, bool], BenchLane] = {}
    notes, without_buckets, without_reuse = [], [], []
    for spec in given:
        specs, reuses = [spec], [False]
        for size in settings.bucket_size:
            if (bucketed := _with_bucket(spec, size)) is None:
                without_buckets.append(str(spec))
            elif bucketed == spec:
                notes.append(f"{spec} has buckets of {size} already. Give another size to see a change.")
            else:
                specs.append(bucketed)
        if settings.reuse_cache and _can_reserve(spec, shape):
            reuses.append(True)
        elif settings.reuse_cache:
            without_reuse.append(str(spec))
        for changed, reuse in product(specs, reuses):
            is_given = changed in given and not reuse
            lanes.setdefault((changed, reuse), BenchLane(changed, reuse, None if is_given else spec))
    for lack, names in (("have no buckets", without_buckets), ("cannot be reused", without_reuse)):
        if names:
            notes.append(f"These caches {lack}, so no row shows that: {'; '.join(dict.fromkeys(names))}.")
    return list(lanes.values()), list(dict.fromkeys(notes))


def _with_bucket(spec: CacheSpec, size: int) -> CacheSpec | None:
    if "bucket" not in spec.backend.options():
        return None
    try:
        replace(spec.backend, bucket=1)  # type: ignore[call-arg]
    except InputError:  # bare fp8 is transformers' layer, which takes the option's default only
        return None
    return replace(spec, backend=replace(spec.backend, bucket=size))  # type: ignore[call-arg]


def _can_reserve(spec: CacheSpec, shape: LayerShape) -> bool:
    return type(spec.backend.make_layer(shape)).reserve is not Layer.reserve
