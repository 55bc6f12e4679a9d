"""What a plan needs to know of a model."""

from dataclasses import dataclass
from typing import NamedTuple

from kvlens.geometry import Geometry
from kvlens.runs.plan import Stream


class StoredWeights(NamedTuple):
    """A checkpoint's weights, where it says how they are stored."""

    format: str
    bytes: int


@dataclass(frozen=True)
class ModelFacts:
    name: str
    geometry: Geometry  # without attention layers if the cache cannot be worked out; a note says why
    parameters: int
    state_bytes: dict[int, int]  # recurrent and convolution state of one sequence, by the dtype's item size
    notes: tuple[str, ...]
    stored_weights: StoredWeights | None = None
    streams: tuple[Stream, ...] = ()
    runtime: str | None = None  # the one program that runs such a file


def unknown_cache(reason: Exception, max_positions: object) -> tuple[Geometry, list[str]]:
    """A geometry and the note for a model whose weights alone can be planned."""
    limit = max_positions if type(max_positions) is int and max_positions > 0 else None
    return Geometry(0, (), 0, limit, False), [f"The cache is NOT counted, only the weights. {reason}"]


def layer_notes(geometry: Geometry, streams: list[Stream], state_is_counted: bool) -> list[str]:
    notes, of_all = [], f"of the {geometry.layer_count} layers"
    if windows := [shape.window for shape in geometry.attention_layers if shape.window]:
        notes.append(
            f"In {len(windows)} {of_all}, the cache stops growing at a window of {max(windows):,} tokens."
        )
    if geometry.latent:
        notes.append("Latent attention: a layer caches one vector a token, from which all its heads read.")
    if streams:
        kinds = " and ".join(dict.fromkeys(stream.what for stream in streams))
        notes.append(f"Its {kinds} grow with the context too. They are counted, unquantized.")
    if geometry.stateful_layers:
        notes.append(
            f"In {geometry.stateful_layers} {of_all} there is a recurrent or convolution state, which "
            "does not grow with the context and is never quantized. "
            + (
                "It is counted."
                if state_is_counted
                else "It is NOT counted: this config does not reveal its size."
            )
        )
    return notes
