"""What the service takes, and how it says no."""

from dataclasses import dataclass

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


def refuse_over(limit: int, size: int, what: str) -> None:
    if size > limit:
        raise HTTPException(413, f"this request is over the limit of {limit:,} {what}: split it")
