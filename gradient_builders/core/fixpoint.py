"""Nested searches for a fixed point, such as what holds in every iteration of a loop.

Each attempt at an outer loop repeats the searches of those inside it, which would double the work
with every level. Assumptions only ever weaken, so an inner search resumes where it last ended.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass
class Search(Generic[T]):
    """`found` is for the caller to set, and is there again when the same search is repeated."""

    current: ContextVar[Search[T] | None]
    found: T | None = None
    _inner: dict[tuple[str, int], Search[T]] = field(default_factory=dict)
    _begun: Counter[str] = field(default_factory=Counter)

    @classmethod
    def begin(cls, current: ContextVar[Search[T] | None], name: str) -> Search[T]:
        """`current` holds the search of this kind whose attempt is running, if any."""
        if (outer := current.get()) is None:
            return cls(current)
        outer._begun[name] += 1
        return outer._inner.setdefault((name, outer._begun[name]), cls(current))

    @contextmanager
    def attempt(self) -> Iterator[None]:
        self._begun.clear()
        token = self.current.set(self)
        try:
            yield
        finally:
            self.current.reset(token)
