"""A lane's cache in llama.cpp: a context of its own, in the other process."""

import weakref
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from kvlens.caches import CacheSpec
from kvlens.engines.llamacpp.process import Process
from kvlens.runs import Progress, Watch

TOKENS_A_PASS = 512  # llama.cpp's own default
_NAMES = count()


class Format(NamedTuple):
    types: tuple[str, str]  # ggml's names, for keys and for values
    rotate: bool = True


F16 = Format(("f16", "f16"))


class Context(Cache):
    """One sequence. It has no layers here: llama.cpp holds them."""

    def __init__(self, process: Process, spec: CacheSpec, form: Format, room: int) -> None:
        super().__init__(layers=[])
        self._process, self.spec, self.format, self.tokens = process, spec, form, 0
        self._open(room)

    def _open(self, room: int) -> None:
        self._name, self.room = next(_NAMES), room
        self._close = weakref.finalize(self, self._process.close, self._name)
        self._close.atexit = False
        self._process.ask("open", self._name, *self.format, self.room, torch.get_num_threads())

    def copy(self, room: int = 0) -> "Context":
        other = Context(self._process, self.spec, self.format, max(room, self.room))
        self._process.ask("copy", self._name, other._name)
        other.tokens = self.tokens
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "Context":
        return self.copy()

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.tokens

    def state_bytes(self) -> int:
        """llama.cpp's own count: the tokens' keys and values, with a few bytes for each one's position."""
        return int(self._process.ask("state_bytes", self._name))

    def decode(
        self, tokens: list[int], rows: int = 1, watching: tuple[Watch, Progress] | None = None
    ) -> Tensor:
        """At most a pass of tokens -> the logits after each of the last few [rows, vocabulary]."""
        if self.tokens + len(tokens) > self.room:
            self._grow(2 * (self.tokens + len(tokens)))
        request: tuple[Any, ...] = ("decode", self._name, tokens, rows)
        logits = self._process.ask_watching(*watching, *request) if watching else self._process.ask(*request)
        self.tokens += len(tokens)
        return torch.frombuffer(logits, dtype=torch.float32).view(rows, -1)

    def _grow(self, room: int) -> None:
        """A context's size is fixed, so the cache moves to a larger one."""
        old, close_old = self._name, self._close
        self._open(room)
        self._process.ask("copy", old, self._name)
        close_old()
