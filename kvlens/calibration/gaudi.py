"""Intel Gaudi's MEASURE and QUANTIZE files, as far as they concern the KV cache."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, field_validator

from kvlens.caches import CacheSpec, parse_spec, quote_path
from kvlens.errors import InputError, describe_invalid
from kvlens.geometry import Geometry
from kvlens.inputs.textfiles import read_json_object

_CACHE_TYPES = {"kvcache", "vllmkvcache"}
_WEIGHT_SETTINGS = ("weight", "use_qdq", "fake_quant")
# The part about activations, then an optional part about weights.
_SCALE_METHOD = re.compile(
    r"(?:act_)?(unit_scale|maxabs_hw|maxabs_pow2|maxabs_arbitrary)(_opt_weight|_weights_\w+)?"
)


class ModuleList(BaseModel):
    types: list[str] = []
    names: list[str] = []  # patterns, searched for in a module's name

    @field_validator("names")
    @classmethod
    def _are_patterns(cls, names: list[str]) -> list[str]:
        for name in names:
            try:
                re.compile(name)
            except re.error as error:
                raise ValueError(f"{name!r} is not a valid pattern") from error
        return names

    def has_cache_type(self) -> bool:
        return any(kind.lower() in _CACHE_TYPES for kind in self.types)

    def has_name(self, module: str) -> bool:
        return any(re.search(name, module) for name in self.names)


class QuantConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    method: Literal["hooks"] = "hooks"
    mode: Literal["measure", "quantize"]
    observer: Literal["maxabs"] = "maxabs"
    scale_method: str = "maxabs_hw"
    fp8_config: Literal["e4m3", "e5m2"] = "e4m3"
    dump_stats_path: str = "stats"
    allowlist: ModuleList = Field(ModuleList(), validation_alias=AliasChoices("allowlist", "whitelist"))
    blocklist: ModuleList = Field(ModuleList(), validation_alias=AliasChoices("blocklist", "blacklist"))

    @field_validator("method", "mode", "observer", "scale_method", "fp8_config", mode="before")
    @classmethod
    def _in_any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @property
    def scales_path(self) -> Path:
        """Gaudi's tools take `dump_stats_path` as a prefix too, relative to the working folder."""
        return Path(f"{self.dump_stats_path}_kvlens.json")

    @property
    def _scale_parts(self) -> tuple[str | None, ...]:
        match = _SCALE_METHOD.fullmatch(self.scale_method)
        return match.groups() if match else (None, None)

    def to_spec(self, geometry: Geometry) -> CacheSpec:
        if self.mode == "measure":
            raise InputError(
                "This is a MEASURE file. Give it to `kvlens calibrate`, and use its QUANTIZE file here."
            )
        skipped = frozenset(
            shape.index for shape in geometry.attention_layers if not self._selects(shape.index)
        )
        if len(skipped) == len(geometry.attention_layers):
            raise InputError(
                "The file's allowlist and blocklist leave no KV cache to quantize. Allow the type KVCache."
            )
        if (method := self._scale_parts[0]) is None:
            raise InputError(
                f"The file's scale_method, {self.scale_method[:60]}, has no counterpart here. "
                "Use unit_scale, maxabs_hw, maxabs_pow2 or maxabs_arbitrary."
            )
        if method == "unit_scale":
            scales = "unit"
        elif not self.scales_path.is_file():
            raise InputError(f"{self.scales_path} is missing. Run `kvlens calibrate --quant-config` first.")
        else:
            scales = quote_path(self.scales_path) + ("" if method == "maxabs_arbitrary" else ",pow2=on")
        return replace(parse_spec(f"fp8,scales={scales},format={self.fp8_config}"), blocklist=skipped)

    def _selects(self, layer: int) -> bool:
        allow, block = self.allowlist, self.blocklist
        if block.has_cache_type() or (allow.types and not allow.has_cache_type()):
            return False
        keys, values = (
            (not allow.names or allow.has_name(module)) and not block.has_name(module)
            for module in _cache_modules(layer)
        )
        if keys != values:
            raise InputError(
                f"The file selects only one of layer {layer}'s k_cache and v_cache. Select both or neither."
            )
        return keys

    def notes(self, geometry: Geometry) -> list[str]:
        """The settings that do not apply, or not as they do on Gaudi."""
        method, weight_part = self._scale_parts
        notes = [
            "Only the KV cache is quantized here; on Gaudi this file also quantizes weights and activations."
        ]
        if weight_part:
            notes.append(
                f"The {weight_part.lstrip('_')} part of scale_method concerns weights and does not apply."
            )
        if method == "maxabs_hw" and self.mode == "quantize":
            notes.append(
                "maxabs_hw takes the powers of two that Gaudi's hardware has; here any power of two is used."
            )
        modules = [module for shape in geometry.attention_layers for module in _cache_modules(shape.index)]
        for title, entries in (("allowlist", self.allowlist), ("blocklist", self.blocklist)):
            others = [kind for kind in entries.types if kind.lower() not in _CACHE_TYPES]
            others += [
                name for name in entries.names if not any(re.search(name, module) for module in modules)
            ]
            notes += [
                f"{title} entry {entry} concerns weights, not the KV cache, and does not apply."
                for entry in others
            ]
        for key in self.model_extra or {}:
            reason = (
                "concerns weights"
                if any(word in key for word in _WEIGHT_SETTINGS)
                else "has no counterpart here"
            )
            notes.append(f"{key} {reason} and does not apply.")
        return notes


def _cache_modules(layer: int) -> tuple[str, str]:
    return f"model.layers.{layer}.self_attn.k_cache", f"model.layers.{layer}.self_attn.v_cache"


def load_quant_config(path: str | Path) -> QuantConfig:
    try:
        return QuantConfig.model_validate(read_json_object(path))
    except ValidationError as error:
        raise InputError(
            f"{Path(path).name} is not a usable Gaudi config ({describe_invalid(error)})."
        ) from error
