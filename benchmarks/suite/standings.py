"""The table of accuracies, and each configuration's standing against the peers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from benchmarks.common.tables import table_line
from benchmarks.suite.cells import Cell
from benchmarks.suite.ledger import Ledger, Score, System

ALLOWED_GAP = 0.02
Pair = tuple[Cell, Score, Score]


def paired_difference(pairs: Sequence[Pair]) -> tuple[float, float]:
    """The first system's accuracy less the second's, and the standard error of that over the scored rows."""
    differences = np.concatenate([ours.right.astype(float) - theirs.right for _, ours, theirs in pairs])
    texts = [row.text for cell, _, _ in pairs for row in cell.scored]
    # Samples share their scored rows, and a row that is scored three times is still one observation.
    residuals = np.bincount(np.unique(texts, return_inverse=True)[1], differences - differences.mean())
    return float(differences.mean()), float(np.linalg.norm(residuals) / len(differences))


class Standings:
    def __init__(self, cells: Sequence[Cell], systems: Sequence[System], ledger: Ledger) -> None:
        self._cells, self._ledger = cells, ledger
        self._systems = [system for system in systems if self._scores(system, cells)]
        self._names = list(dict.fromkeys(cell.name for cell in cells))
        self._sizes = {size: [cell for cell in cells if cell.size == size] for size in (cell.size for cell in cells)}
        self._samples: dict[tuple[str, str], list[Cell]] = defaultdict(list)
        for cell in cells:
            self._samples[cell.name, cell.size].append(cell)

    def lines(self) -> Iterator[str]:
        if not self._systems:
            yield "Nothing is scored yet."
            return
        yield f"Accuracy in %, at {' / '.join(self._sizes)}. A * marks a figure that lacks some samples.\n"
        yield table_line("set", *(system.title for system in self._systems))
        yield "|---" * (1 + len(self._systems)) + "|"
        for title, names in [*((f"`{name}`", [name]) for name in self._names), ("**mean**", self._names)]:
            figures = [[self._figure(system, names, size) for size in self._sizes] for system in self._systems]
            yield table_line(title, *map(" / ".join, figures))
        for system in self._of_kind("branchfit"):
            encoders = sorted({score.facts["encoder"] for score in self._scores(system, self._cells)})
            yield f"\n**{system.title}**: `{' '.join(system.settings) or 'defaults'}`, on {'; '.join(encoders)}"
            for size, cells in self._sizes.items():
                if self._scores(system, cells):
                    yield f"- {size}"
                    notes = [*self._beside_setfit(system, cells), *self._beside_baselines(system, size)]
                    yield from (f"  - {note}" for note in (*notes, *self._facts(system, cells)))

    def _figure(self, system: System, names: list[str], size: str) -> str:
        """Blank unless every set has a score, since a mean over other sets would not compare."""
        by_set = [self._scores(system, self._samples[name, size]) for name in names]
        if not all(by_set):
            return "–"
        whole = sum(map(len, by_set)) == sum(len(self._samples[name, size]) for name in names)
        return (
            f"{100 * fmean(fmean(score.accuracy for score in scores) for scores in by_set):.1f}{'' if whole else '*'}"
        )

    def _beside_setfit(self, system: System, cells: list[Cell]) -> Iterator[str]:
        for setfit in self._of_kind("setfit"):
            pairs, by_set = self._pairs(system, setfit, cells), defaultdict(list)
            for pair in pairs:
                by_set[pair[0].name].append(pair)
            if pairs:
                # Each set counts once, as in the table, however many of its samples SetFit has.
                means, errors = zip(*map(paired_difference, by_set.values()), strict=True)
                error = np.linalg.norm(errors) / len(errors)
                where = f"{len(pairs)} cells of {len(by_set)} sets"
                yield f"against SetFit: {100 * fmean(means):+.1f} ± {100 * error:.1f}, on {where}"
            times = [(ours.facts.get("seconds"), theirs.facts.get("seconds")) for _, ours, theirs in pairs]
            if times := list(filter(all, times)):
                ours, theirs = map(fmean, zip(*times, strict=True))
                yield f"{ours / theirs:.2f} of SetFit's time ({ours:.1f} s to {theirs:.1f} s), on {len(times)} cells"

    def _beside_baselines(self, system: System, size: str) -> Iterator[str]:
        compared, under = 0, []
        for name in self._names:
            gaps = [
                (*paired_difference(pairs), peer.title)
                for peer in self._of_kind("tfidf", "mean")
                if (pairs := self._pairs(system, peer, self._samples[name, size]))
            ]
            if gaps:
                compared += 1
                gap, error, title = min(gaps)
                if gap < -(ALLOWED_GAP + error):
                    under.append(f"`{name}` {100 * gap:+.1f} ± {100 * error:.1f} ({title})")
        if compared:
            yield f"under the better baseline on {len(under)} of {compared} sets: {', '.join(under)}".rstrip(": ")

    def _facts(self, system: System, cells: list[Cell]) -> Iterator[str]:
        scores = self._scores(system, cells)
        if gaps := [score.facts["validation"] - score.accuracy for score in scores if "validation" in score.facts]:
            yield f"validation less scored accuracy: {100 * fmean(gaps):+.1f}"
        if f1s := [score.facts["macro_f1"] for score in scores if "macro_f1" in score.facts]:
            yield f"macro F1: {100 * fmean(f1s):.1f}"
        yield f"calibration error: {fmean(score.facts['calibration_error'] for score in scores):.3f}"
        yield f"largest head: {max(score.facts['head_bytes'] for score in scores):,} bytes"
        if times := [score.facts["seconds"] for score in scores if "seconds" in score.facts]:
            yield f"mean time: {fmean(times):.1f} s"

    def _of_kind(self, *kinds: str) -> list[System]:
        return [system for system in self._systems if system.kind in kinds]

    def _scores(self, system: System, cells: Sequence[Cell]) -> list[Score]:
        return [score for cell in cells if (score := self._ledger.find(cell, system))]

    def _pairs(self, system: System, peer: System, cells: Sequence[Cell]) -> list[Pair]:
        pairs = ((cell, self._ledger.find(cell, system), self._ledger.find(cell, peer)) for cell in cells)
        return [(cell, ours, theirs) for cell, ours, theirs in pairs if ours and theirs]
