"""A layer that quantizes each token by itself, as it arrives. A backend need only say how."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from kvlens.caches.buffer import Buffer
from kvlens.caches.layer import Grid, Layer


class TokenStore(ABC):
    """One layer's keys, or its values."""

    def __init__(self, bucket: int = 1) -> None:
        self.bucket, self.reserved = bucket, 0
        self.buffers: list[Buffer] = []  # one for each tensor that `encode` gives

    @abstractmethod
    def encode(self, states: Tensor) -> tuple[Tensor, ...]:
        """[batch, kv_heads, tokens, dim] in float32 -> the tensors to store, with the same first axes."""

    @abstractmethod
    def decode(self, *parts: Tensor) -> Tensor: ...

    def grid_of(self, head: int, token: int, channel: int) -> Grid | None:
        """The channels that share this one's levels, for Inside to draw."""
        return None

    def append(self, states: Tensor) -> None:
        parts = self.encode(states.detach().float())
        self.buffers = self.buffers or [Buffer(self.bucket) for _ in parts]
        for buffer, part in zip(self.buffers, parts, strict=True):
            buffer.reserved = self.reserved
            buffer.append(part)

    def read(self) -> Tensor:
        return self.decode(*(buffer.used for buffer in self.buffers))


class TokenwiseLayer(Layer):
    def __init__(self, keys: TokenStore, values: TokenStore) -> None:
        super().__init__()
        self.key_store, self.value_store = keys, values

    @property
    def buffers(self) -> list[Buffer]:
        return [*self.key_store.buffers, *self.value_store.buffers]

    @property
    def held_tokens(self) -> int:
        return self.key_store.buffers[0].count if self.key_store.buffers else 0

    @property
    def quantized_tokens(self) -> int:
        return self.held_tokens

    @property
    def spare_bytes(self) -> int:
        return sum(buffer.spare_bytes for buffer in self.buffers)

    def reserve(self, tokens: int) -> None:
        self.key_store.reserved = self.value_store.reserved = tokens

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        is_prefill = self.cumulative_length == 0
        if is_prefill:
            self.lazy_initialization(key_states, value_states)
        self.key_store.append(key_states)
        self.value_store.append(value_states)
        self.cumulative_length += key_states.shape[-2]
        # A prefill is exact, as with every backend, so that a shared one gives the same cache.
        keys, values = (key_states, value_states) if is_prefill else self.read_back()
        if (expired := self.held_tokens - (self.cumulative_length - self.keep_from)) > 0:
            for buffer in self.buffers:
                buffer.drop_oldest(expired)
        return keys, values

    def read_back(self) -> tuple[Tensor, Tensor]:
        return self.key_store.read().to(self.dtype), self.value_store.read().to(self.dtype)

    def grid_of(self, kind: int, head: int, channel: int) -> Grid | None:
        token = self.held_tokens // 2
        grid = (self.key_store, self.value_store)[kind].grid_of(head, token, channel)
        return grid and grid._replace(members=f"{grid.members} of token {self.position_of(token):,}")

    def select_rows(self, rows: Tensor) -> None:
        for buffer in self.buffers:
            buffer.select_rows(rows)

    def drop_newest(self, count: int) -> None:
        for buffer in self.buffers:
            buffer.count -= count

    def clear(self) -> None:
        for buffer in self.buffers:
            buffer.clear()
