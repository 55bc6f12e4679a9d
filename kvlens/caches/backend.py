"""What a backend must know: its valid settings, its layer class and its predicted bytes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, NamedTuple

from kvlens.caches.layer import Layer
from kvlens.errors import InputError
from kvlens.geometry import Geometry, LayerShape


class Bits(NamedTuple):
    keys: int
    values: int

    def __str__(self) -> str:
        return str(self.keys) if self.keys == self.values else f"k{self.keys}v{self.values}"


@dataclass(frozen=True)
class Option:
    default: Any
    help: str
    kind: type
    choices: tuple[Any, ...] | None = None
    limits: tuple[int, int] = (0, 2**20)  # of a whole number
    is_file: bool = False


def option(default: Any, help: str, *, kind: type | None = None, **details: Any) -> Any:
    """A dataclass field that the spec grammar can set."""
    return field(
        default=default, metadata={"option": Option(default, help, kind or type(default), **details)}
    )


def bucket_option(default: int = 32) -> Any:
    return option(default, "storage grows by this many tokens at a time", limits=(1, 2**20))


class Workload(NamedTuple):
    """How a cache will be used: one prefill, then one token at a time."""

    batch: int
    prompt_tokens: int
    steps: int = 0


class Deployment(NamedTuple):
    """Where a cache can be had without KV Lens."""

    runtime: Literal["transformers", "llama.cpp", "vLLM"]
    flags: str  # what selects it there

    def note(self) -> str:
        return (
            f"To store every layer this way in {self.runtime}, use `{self.flags}`. "
            "The size and rounding carry over; the speed does not."
        )


@dataclass(frozen=True)
class Backend(ABC):
    """One way to store keys and values. An instance holds its settings."""

    name: ClassVar[str]
    summary: ClassVar[str]
    widths: ClassVar[tuple[int, ...]]  # the first is the default
    separate_widths: ClassVar[bool] = False  # whether keys and values may differ
    install: ClassVar[str] = ""  # the fix when it does not run

    bits: Bits

    def __post_init__(self) -> None:
        if self.bits.keys != self.bits.values and not self.separate_widths:
            raise InputError(
                f"{self.name} gives keys and values one width. Use packed or llamacpp to set them apart."
            )
        for width in self.bits:
            if width not in self.widths:
                nearest = min(self.widths, key=lambda offered: abs(offered - width))
                offered = ", ".join(map(str, self.widths))
                raise InputError(
                    f"{self.name} has no {width}-bit form (it has {offered}). Use {self.name}:{nearest}."
                )

    @classmethod
    def options(cls) -> dict[str, Option]:
        return {item.name: item.metadata["option"] for item in fields(cls) if item.metadata}

    @abstractmethod
    def make_layer(self, shape: LayerShape) -> Layer: ...

    @abstractmethod
    def predict_bytes(self, shape: LayerShape, batch: int, tokens: int, itemsize: int) -> int:
        """Bytes held once a prefill has stored `tokens` tokens, with arithmetic of `itemsize` bytes."""

    def check_model(self, geometry: Geometry, model_identity: str | None) -> None:  # noqa: B027
        """Raise InputError if these settings are not for this model."""

    def obstacle(self, shape: LayerShape, workload: Workload) -> str | None:
        """Why these settings cannot serve this workload, if they cannot."""
        return None

    def alternatives(self) -> list["Backend"]:
        """Settings to offer when there is an obstacle, the nearest first."""
        return []

    def notes(self, prompt_ids: Sequence[int] = ()) -> list[str]:
        """What a reader of this backend's figures should know."""
        return []

    def needs_library(self) -> bool:
        """Whether these settings rest on code that may be missing or of the wrong version."""
        return bool(self.install)

    def files(self) -> list[str]:
        return []
