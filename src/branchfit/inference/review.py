"""Which predictions a person should check, for the others to reach an accuracy.

The cut-off is the lowest confidence at which the held-out rows refute a lower accuracy, by an exact binomial test. The
cut-offs are tested in order, from a few starts, until one fails (Learn then Test: Angelopoulos et al., 2021).
"""

from collections.abc import Sequence
from itertools import takewhile
from math import ceil, inf, log
from typing import Any

from torch import Tensor

from branchfit.errors import BranchFitError
from branchfit.nn.readout import Outputs
from branchfit.nn.summary import CutOff, Evidence, Summary
from branchfit.store.head import SavedHead
from branchfit.tasks.base import Classes

# As shares of the cut-offs. The first keep too few rows to refute anything, and would end the tests at once.
_STARTS = (0.1, 0.3, 0.6, 1)
_RISK = 0.1
"""The chance, over draws of the held-out rows, that the kept texts fall short."""


def summary_of(head: SavedHead) -> Summary:
    if head.summary is None:
        raise BranchFitError(
            "this head has no summary of its training rows, as it is from release 0.1 or from class names alone: "
            "train it again on labelled rows, with `branchfit fit` or with its own command and overwrite=true"
        )
    return head.summary


class Reviewer:
    def __init__(self, head: SavedHead, min_accuracy: float) -> None:
        if not 0 < min_accuracy < 1:
            raise BranchFitError(f"the accuracy {min_accuracy:g} is not between 0 and 1: give one such as 0.95")
        if not isinstance(task := head.description.task, Classes):
            raise BranchFitError("a regression has no accuracy to promise: ask for none")
        self._task, self._summary = task, summary_of(head)
        evidence = self._summary.evidence
        # A correction moves every confidence, so cut-offs that were measured before it promise nothing.
        self.cut_off = None if evidence.corrections else lowest_safe(evidence.cut_offs, min_accuracy)
        self.notice: str | None = None
        """Why the accuracy is not promised."""
        if self.cut_off is None:
            self.notice = f"every text is marked for review, as {_why_none(evidence, min_accuracy)}"

    def needs_review(self, outputs: Outputs) -> Tensor:
        lowest = self.cut_off.confidence if self.cut_off else inf
        return (self._task.confidence(outputs.logits) < lowest) | (self._summary.novelty(outputs) > 1)

    def predictions(self, outputs: Outputs) -> list[dict[str, Any]]:
        columns = self.needs_review(outputs).tolist(), self._summary.novelty(outputs).tolist()
        return [
            prediction | {"review": review, "novelty": round(novelty, 4)}
            for prediction, review, novelty in zip(self._task.predictions(outputs.logits), *columns, strict=True)
        ]


def marked_unread(prediction: dict[str, Any]) -> dict[str, Any]:
    """That of a text which the encoder cannot read. However sure it looks, no cut-off vouches for it."""
    return prediction | ({"review": True} if "review" in prediction else {}) | {"unread": True}


def lowest_safe(cut_offs: Sequence[CutOff], min_accuracy: float) -> CutOff | None:
    from scipy.special import bdtr

    def is_safe(own: CutOff) -> bool:
        return bool(bdtr(own.wrong, own.kept, 1 - min_accuracy) <= _RISK / len(_STARTS))

    runs = (takewhile(is_safe, cut_offs[max(0, round(start * len(cut_offs)) - 1) :]) for start in _STARTS)
    return min((own for run in runs for own in run), default=None)


def _why_none(evidence: Evidence, min_accuracy: float) -> str:
    if evidence.corrections:
        return (
            f"the head has learned {evidence.corrections:,} correction{'s' * (evidence.corrections != 1)} "
            "since it was measured: measure it again on fresh rows, with `branchfit update --validation`"
        )
    if not evidence.cut_offs:
        return (
            "this head was not measured on held-out rows: train again with data.holdout above 0, "
            "or give `branchfit update` fresh rows as --validation"
        )
    wanted, rows = f"{100 * min_accuracy:g}%", evidence.cut_offs[-1].kept
    if rows < (needed := ceil(log(_RISK / len(_STARTS)) / log(min_accuracy))):
        return f"{rows:,} held-out rows are too few to promise {wanted}, which takes {needed:,} or more: label more"
    return f"no share of the {rows:,} held-out rows is surely {wanted} right: ask for less, or label more"
