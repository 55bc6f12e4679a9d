"""What a plan needs to know of a model, found by building it on the meta device, which has no memory."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.cache_utils import (
    DynamicCache,
)

from kvlens.caches.build import make_exact_cache
from kvlens.caches.feeding import call_model
from kvlens.engines import hub
from kvlens.errors import InputError, first_line
from kvlens.geometry import Geometry
from kvlens.plan.configs import build_config, find_document

_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads")
_MAX_SIZE = 2**40
_MAX_WINDOWS = 8  # each adds to the search for the longest context; real models have one or two


@dataclass(frozen=True)
class ModelFacts:
    name: str
    geometry: Geometry
    parameters: int
    state_bytes: dict[int, int]  # recurrent and convolution state of one sequence, by the dtype's item size
    notes: tuple[str, ...]


def find_model(model: str) -> ModelFacts:
    """`model` is a config.json file, a folder, a shipped geometry or a Hub id."""
    return describe_model(*find_document(model))


def describe_model(name: str, document: dict[str, Any]) -> ModelFacts:
    """Building a model changes torch's default dtype for a moment: in the app, call this on the runner."""
    config = build_config(document, name)
    # Left to choose, some models fetch an attention kernel.
    config._attn_implementation = "eager"
    try:
        geometry = Geometry.from_config(config)
        _check_sizes(geometry)
        parameters = hub.parameter_count(config)
        make_exact_cache(config)  # refuses the kinds of cache layer that we cannot stand in for
    except InputError:
        raise
    except Exception as error:  # each architecture has its own ways to object
        reason = ("unknown value " if isinstance(error, KeyError) else "") + first_line(error)
        raise InputError(f"No model can be built from {name} ({reason}). Check the config.") from error
    state = _state_bytes(config) if geometry.stateful_layers else {}
    notes = [*_config_notes(config, document), *_layer_notes(geometry, bool(state))]
    return ModelFacts(name, geometry, parameters, state, tuple(notes))


def _check_sizes(geometry: Geometry) -> None:
    sizes = [geometry.max_positions]
    for shape in geometry.attention_layers:
        sizes += [shape.kv_heads, shape.key_dim, shape.value_dim, shape.window]
    if not all(size is None or (type(size) is int and 0 < size < _MAX_SIZE) for size in sizes):
        raise ValueError("heads, head sizes, windows and positions must be positive whole numbers")
    if len({shape.window for shape in geometry.attention_layers}) > _MAX_WINDOWS:
        raise ValueError(f"its layers have more than {_MAX_WINDOWS} different windows")


def _state_bytes(config: Any) -> dict[int, int]:
    """No config field gives it in general, so two tokens go through the model. Empty if that fails."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would recommend faster kernels for this pass
    try:
        found = {
            dtype.itemsize: _state_after_a_pass(config, dtype) for dtype in (torch.bfloat16, torch.float32)
        }
    except Exception:  # a model that looks at its values, or has a cache class of its own
        return {}
    finally:
        transformers.logging.set_verbosity(verbosity)
    return found if all(found.values()) else {}


@torch.no_grad()
def _state_after_a_pass(config: Any, dtype: torch.dtype) -> int:
    config = copy.deepcopy(config)
    config._experts_implementation = "batched_mm"  # the others look at values, or refuse float32
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    cache = DynamicCache(config=config)
    call_model(model.eval(), torch.zeros(1, 2, dtype=torch.long, device="meta"), cache)
    return sum(
        _nbytes(getattr(layer, name, None))
        for layer in cache.layers
        for name in ("conv_states", "recurrent_states")
    )


def _nbytes(holder: Any) -> int:
    if isinstance(holder, dict | list | tuple):
        return sum(map(_nbytes, holder.values() if isinstance(holder, dict) else holder))
    return holder.nbytes if isinstance(holder, torch.Tensor) else 0


def _config_notes(config: Any, document: dict[str, Any]) -> list[str]:
    notes = []
    if config.get_text_config(decoder=True) is config:
        absent = [name for name in _SIZES if not {name, config.attribute_map.get(name)} & set(document)]
        absent = [name for name in absent if not isinstance(getattr(type(config), name, None), property)]
        if assumed := [f"{name} = {getattr(config, name)}" for name in absent if hasattr(config, name)]:
            notes.append(
                f"The config leaves sizes out, so transformers' defaults stand in: {', '.join(assumed)}."
            )
    if document.get("quantization_config"):
        notes.append("This checkpoint is quantized. Set the weights' bits to match it.")
    return notes


def _layer_notes(geometry: Geometry, state_is_counted: bool) -> list[str]:
    notes, of_all = [], f"of the {geometry.layer_count} layers"
    if windows := [shape.window for shape in geometry.attention_layers if shape.window]:
        notes.append(
            f"In {len(windows)} {of_all}, the cache stops growing at a window of {max(windows):,} tokens."
        )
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
