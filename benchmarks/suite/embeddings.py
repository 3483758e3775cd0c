"""A hub encoder's mean states, by `transformers` alone, cached by text."""

import hashlib
import re
import sqlite3
from contextlib import closing
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_cache_path

_BATCH, _MOST_TOKENS = 32, 512


def prefix_of(encoder: str) -> str:
    """The e5 models were trained with one, and their cards ask for it when classifying."""
    return "query: " if re.search(r"\be5\b", encoder) else ""


def mean_states(encoder: str, texts: list[str]) -> NDArray[np.float32]:
    texts = [prefix_of(encoder) + text for text in texts]
    keys = {text: hashlib.sha256(f"{encoder}\n{text}".encode()).digest() for text in texts}
    path = user_cache_path("branchfit-suite", ensure_exists=True) / "mean_states.sqlite"
    with closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as kept:
        kept.execute("PRAGMA synchronous = OFF")
        kept.execute("CREATE TABLE IF NOT EXISTS states (key BLOB PRIMARY KEY, state BLOB)")

        def find(text: str) -> tuple[bytes] | None:
            return kept.execute("SELECT state FROM states WHERE key = ?", [keys[text]]).fetchone()

        # Like lengths need less padding.
        missing = sorted((text for text in keys if not find(text)), key=len)
        for start in range(0, len(missing), _BATCH):
            batch = missing[start : start + _BATCH]
            states = [(keys[text], state.tobytes()) for text, state in zip(batch, _encode(encoder, batch), strict=True)]
            kept.executemany("INSERT OR REPLACE INTO states VALUES (?, ?)", states)
        return np.stack([np.frombuffer(find(text)[0], np.float32) for text in texts])


def _encode(encoder: str, texts: list[str]) -> NDArray[np.float32]:
    tokenizer, model = _load(encoder)
    longest = min(tokenizer.model_max_length, _MOST_TOKENS)
    batch = tokenizer(texts, padding=True, truncation=True, max_length=longest, return_tensors="pt")
    mask = batch["attention_mask"].unsqueeze(-1)
    return ((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)).numpy()


@cache
def _load(encoder: str) -> tuple[Any, Any]:
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(encoder).float().eval().requires_grad_(False)
    return AutoTokenizer.from_pretrained(encoder), model
