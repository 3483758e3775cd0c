"""Scores, kept as JSON lines so that a rerun skips what is done. They hold no text of the data."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.suite.cells import Cell

_KEY = ("set", "size", "sample", "on", "rows", "system", "settings")


class System(NamedTuple):
    title: str
    """Only for display, so that renaming a configuration keeps its scores."""
    kind: str
    settings: tuple[str, ...] = ()


class Score(NamedTuple):
    right: NDArray[np.bool_]
    """For each scored row."""
    facts: dict[str, Any]

    @classmethod
    def of(cls, cell: Cell, guesses: Sequence[str], **facts: object) -> "Score":
        right = np.array([guess == row.label for guess, row in zip(guesses, cell.scored, strict=True)])
        return cls(right, {name: value for name, value in facts.items() if value is not None})

    @property
    def accuracy(self) -> float:
        return float(self.right.mean())


class Ledger:
    def __init__(self, *paths: Path) -> None:
        """Of two lines with one key, the later counts."""
        self._records: dict[str, dict[str, Any]] = {}
        for path in paths:
            for line in path.read_bytes().splitlines() if path.exists() else ():
                try:
                    record = json.loads(line)
                except json.JSONDecodeError:
                    continue  # A kill cut it short, so its cell is scored again.
                self._records[_key(record)] = record

    def find(self, cell: Cell, system: System) -> Score | None:
        if not (record := self._records.get(_key(_identity(cell, system)))):
            return None
        bits = np.frombuffer(base64.b64decode(record["right"]), np.uint8)
        return Score(np.unpackbits(bits, count=len(cell.scored)).astype(bool), record["facts"])

    def add(self, path: Path, cell: Cell, system: System, score: Score) -> None:
        right = base64.b64encode(np.packbits(score.right).tobytes()).decode()
        record = _identity(cell, system) | {"accuracy": round(score.accuracy, 4), "facts": score.facts, "right": right}
        self._records[_key(record)] = record
        path.parent.mkdir(parents=True, exist_ok=True)
        cut_short = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
        with path.open("a", encoding="utf-8") as file:
            file.write("\n" * cut_short + json.dumps(record) + "\n")


def _identity(cell: Cell, system: System) -> dict[str, Any]:
    return {**cell.key, "system": system.kind, "settings": system.settings}


def _key(record: dict[str, Any]) -> str:
    return json.dumps([record[name] for name in _KEY])
