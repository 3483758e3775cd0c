"""What the service takes, and how it says no."""

import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil

from fastapi import HTTPException


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 5_000_000
    body_seconds: float = 60
    """A client that stops sending must not hold up a shutdown."""
    texts: int = 10_000
    text_tokens: int = 100_000
    head_tokens: int = 20_000_000
    """A request's tokens times its heads."""
    scores: int = 500_000
    """In one response: the heads' labels, times the texts or, for explanations, the tokens."""
    queued_requests: int = 1_000
    queued_bytes: int = 50_000_000
    feedback_texts: int = 1_000
    feedback_text_tokens: int = 10_000
    feedback_text_characters: int = 100_000
    """White space makes no tokens, but is stored."""
    feedback_a_minute: int = 2_000
    """Texts from one token, or from all the clients that have none."""
    learned_heads: int = 10_000
    learned_heads_a_user: int = 100
    """The clients that have no token count as one user."""


class Rate:
    """A token bucket for each key, kept as the time at which it is full again."""

    def __init__(self, a_minute: int) -> None:
        self._a_minute = a_minute
        self._full_at: dict[Hashable, float] = {}

    @contextmanager
    def spending(self, key: Hashable, texts: int) -> Iterator[None]:
        """They are given back if the block fails."""
        now, seconds = time.monotonic(), 60 * texts / self._a_minute
        self._full_at = {own: full_at for own, full_at in self._full_at.items() if full_at > now}
        if (wait := ceil(self._full_at.get(key, now) - now + seconds - 60)) > 0:
            detail = f"this feedback is over the rate of {self._a_minute:,} texts a minute: send it again in {wait} s"
            raise HTTPException(429, detail, {"Retry-After": str(wait)})
        self._full_at[key] = self._full_at.get(key, now) + seconds
        try:
            yield
        except Exception:
            self._full_at[key] = self._full_at.get(key, now) - seconds
            raise


def refuse_over(limit: int, size: int, what: str) -> None:
    if size > limit:
        raise HTTPException(413, f"this request is over the limit of {limit:,} {what}: split it")
