"""Any number of labels for a row: from a list, a delimited cell, or 0/1 columns."""

import re
from collections import Counter
from collections.abc import Sequence
from operator import not_
from typing import Annotated, Literal, Self

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor
from torch.nn import functional

from branchfit.errors import BranchFitError
from branchfit.runtime import tasks as rules
from branchfit.spec import listed
from branchfit.tasks.base import CERTAIN, Affine, Classes, Probability, check_labels, read_mapping
from branchfit.tasks.calibration import best_threshold, label_thresholds, most_likely
from branchfit.tasks.cell import FLAGS, Cell, Value, is_blank, labels_in, whole_characters

Blank = Literal["auto", "unlabelled", "no_label"]
# Brackets that follow a word, since the faces ":(" and ":)" can be labels.
_BRACKETED = r"(?<=\w) ?(?:\((?:[^()]|\([^()]*\))*\)|\[[^\[\]]*\]|（[^（）]*）)"

# A label stands alone if at most this share of its rows have another, since people slip.
_MOST_ACCOMPANIED = 0.05
# And if it is this unlikely that the label would be alone so often, were it like the others.
_CHANCE_ALONE = 0.001


def _thresholds(value: object) -> object:
    return {} if value is None else read_mapping(value)


def _names(value: object) -> object:
    return value if value == "auto" else listed(value or ())


class MultiLabel(Classes):
    score_names = ("micro_f1", "macro_f1", "accuracy", "average_precision")
    headline = ("micro_f1", "macro_f1", "average_precision")
    constant = "the commonest labels"
    rule = rules.MultiLabel
    kind: Literal["multi_label"] = "multi_label"
    separators: str = Field(",;|", min_length=1)
    # Left out at its default, so that the runs and the heads from before it existed are described as they were.
    blank: Blank = Field("auto", exclude_if=lambda reading: reading == "auto")
    """What a blank label cell means. `auto` is `unlabelled`, but refuses 0/1 columns that leave it in doubt."""
    thresholds: Annotated[dict[str, Probability], BeforeValidator(_thresholds)] = Field({}, exclude_if=not_)
    """Labels' own thresholds. Under `threshold=auto`, one is tuned for each label that has none."""
    alone: Annotated[Literal["auto"] | tuple[str, ...], BeforeValidator(_names)] = Field(
        "auto", exclude_if=lambda alone: alone == "auto"
    )
    """The labels that are never given with another. `auto` finds them in the training rows."""

    def untuned(self) -> Self:
        return super().untuned().model_copy(update={"thresholds": {}})

    def head_columns(self, columns: Sequence[str]) -> dict[str, tuple[str, ...]]:
        return {columns[0] if len(columns) == 1 else "label": tuple(columns)}

    def cell(self, written: dict[str, Value]) -> list[str] | None:
        """An empty list, or 0 in every column, says that no label applies."""
        if all(map(is_blank, written.values())):
            return [] if self.blank == "no_label" else None
        if len(written) > 1:
            return [whole_characters(column) for column, cell in written.items() if is_set(column, cell)]
        labels = labels_in(*written.values())
        return [label for label in (self._split(labels) if isinstance(labels, str) else labels) if label]

    def _split(self, cell: str) -> list[str]:
        separators = self.separators
        if bracketed := re.fullmatch(r"\s*\[(.*)\]\s*", cell, re.DOTALL):
            cell = bracketed[1]
            # NumPy writes numbers and truth values with only spaces between them.
            separators += " \n" if re.fullmatch(r"(?:[\d.\s]|True|False)*", cell) else ""
        parts = [label.strip() for label in re.split(f"[{re.escape(separators)}]", cell)]
        # A model of release 0.2 may have learned the halves of "Money (invoices, fees)".
        return parts if set(parts) <= {*self.labels, ""} else split_labels(cell, separators, self.labels)

    def column(self, cells: list[Cell | None]) -> list[Cell | None]:
        """Rows such as [1, 0, 1] hold a flag for each label, which is then named by its position."""
        filled = {tuple(cell) for cell in cells if cell}
        flags = FLAGS.keys() - {"x", "yes", "no"}
        odd = sorted({item for cell in filled for item in cell if item.casefold() not in flags})
        repeating = sum(
            len(set(cell)) < len(cell) and flags >= {own.casefold() for own in cell} for cell in cells if cell
        )
        if odd and 2 * repeating > len(cells):
            raise BranchFitError(
                f"the labels look like a 0 or 1 for each class, but one is {odd[0][:40]!r}: write 0 or 1"
            )
        # A plain [0, 1] also names the labels 0 and 1, so it proves nothing.
        if odd or not any(cell[1:] for cell in filled - {("0", "1")}):
            return [cell and sorted(set(cell)) for cell in cells]
        widths = sorted(set(map(len, filled)))
        # A trained model's flags reach its last class. In a shorter row, [1, 0] names two classes.
        last_class = max((int(label) for label in self.labels if label.isdecimal()), default=0)
        if len(widths) == 1 and (widths[0] > last_class or repeating):
            check_positions_name_classes(self)
            return [
                cell and sorted(str(at) for at, item in enumerate(cell) if FLAGS[item.casefold()]) for cell in cells
            ]
        if any(len(set(cell)) < len(cell) for cell in filled):
            raise BranchFitError(
                f"the labels look like a 0 or 1 for each class, but one row has {widths[0]} and another {widths[-1]}: "
                "give every row as many"
            )
        return [cell and sorted(cell) for cell in cells]

    def classes(self, cell: Cell) -> list[str]:
        return list(cell)

    def strata(self, cells: Sequence[Cell]) -> list[str]:
        """Each row's rarest label."""
        counts = Counter(label for cell in cells for label in cell)
        return [min(cell, key=counts.__getitem__, default="") for cell in cells]

    def fitted(self, cells: Sequence[Cell]) -> Self:
        counts = Counter(label for cell in cells for label in cell)
        labels = tuple(sorted(counts))
        if all(count == len(cells) for count in counts.values()):
            raise BranchFitError("every training row has the same labels: give rows that differ, or check data.label")
        weights = self.class_weights
        if weights == "balanced":
            weights = {label: max(len(cells) - counts[label], 1) / counts[label] for label in labels}
        alone = labels_that_stand_alone(cells) if self.alone == "auto" else self.alone
        check_labels(labels, class_weights=list(weights or ()), thresholds=list(self.thresholds), alone=alone)
        return self.model_copy(update={"labels": labels, "class_weights": weights, "alone": alone or self.alone})

    def with_classes_of(self, cells: Sequence[Cell]) -> Self:
        """A label that one of these rows has with another no longer stands alone, or that row could not be learned."""
        task = super().with_classes_of(cells)
        if self.alone == "auto":
            return task
        accompanied = _accompanied(cells)
        return task.model_copy(update={"alone": tuple(label for label in self.alone if not accompanied[label])})

    def targets(self, cells: Sequence[Cell]) -> Tensor:
        """A label that training never saw gets a column past the logits, so it counts as missed."""
        index = {label: position for position, label in enumerate(self.labels)}
        places = [(row, index.setdefault(label, len(index))) for row, cell in enumerate(cells) for label in cell]
        targets = torch.zeros(len(cells), len(index), dtype=torch.bool)
        targets[[row for row, _ in places], [column for _, column in places]] = True
        return targets

    def memberships(self, targets: Tensor) -> Tensor:
        """The rows with no label are one more group."""
        return functional.normalize(torch.cat([targets, ~targets.any(1, keepdim=True)], 1).float(), p=1)

    def starting_affine(self, targets: Tensor) -> Affine:
        return torch.ones(()), self.constant_logits(targets) + self.weights.log()

    def loss(self, logits: Tensor, targets: Tensor, smoothing: float = 0) -> Tensor:
        # Smoothing towards one half would drown the rare labels.
        smoothed = targets[:, : len(self.labels)].to(logits) * (1 - smoothing) + smoothing / max(len(self.labels), 2)
        weights = self.weights.to(logits)
        return functional.binary_cross_entropy_with_logits(logits, smoothed, pos_weight=weights) * len(self.labels)

    def divergences(self, logits: Tensor, reference: Tensor, temperature: float = 1) -> Tensor:
        soft = (reference / temperature).sigmoid()
        losses = functional.binary_cross_entropy_with_logits(logits / temperature, soft, reduction="none")
        return temperature * losses.sum(1)

    def certain_logits(self, targets: Tensor) -> Tensor:
        return CERTAIN * (2.0 * targets - 1)

    def calibration(self, logits: Tensor, targets: Tensor) -> Affine:
        """One scale and one shift for all labels, since most have too few rows for their own."""
        unweighted, truth = (logits - self.weights.log()).double(), targets[:, : len(self.labels)].double()
        log_scale, shift = most_likely(
            lambda s: functional.binary_cross_entropy_with_logits(
                unweighted * s[0].exp() + s[1], truth, reduction="sum"
            ),
            2,
        )
        return log_scale.exp(), shift - log_scale.exp() * self.weights.log()

    def tuned(self, logits: Tensor, targets: Tensor) -> Self:
        if self.threshold != "auto":
            return self
        probabilities = self.probabilities(logits)
        truth = targets[:, : len(self.labels)]
        common = best_threshold(probabilities, truth, both_classes=False)
        by_label = zip(self.labels, label_thresholds(probabilities, truth, common).tolist(), strict=True)
        thresholds = {label: round(threshold, 4) for label, threshold in by_label}
        return self.model_copy(update={"threshold": common, "thresholds": thresholds | self.thresholds})

    @property
    def threshold_logits(self) -> Tensor:
        """For each label, the logit from which it is chosen, without any class weights."""
        common = self.threshold if isinstance(self.threshold, float) else 0.5
        return torch.tensor([self.thresholds.get(label, common) for label in self.labels]).logit()

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def margins(self, logits: Tensor) -> Tensor:
        """The lead of the last class that would be guessed over the next.

        The distance from one half will not do: while every class is under it, the surest rows are the nearest.
        """
        probabilities = self.probabilities(logits)
        guessed = (probabilities >= 0.5).sum(1, keepdim=True).clamp(min=1)
        shares = probabilities / probabilities.sum(1, keepdim=True).clamp(min=1e-9, max=1)
        ranked = functional.pad(shares.sort(descending=True).values, (0, 1))
        return (ranked.gather(1, guessed - 1) - ranked.gather(1, guessed))[:, 0]

    def doubts(self, logits: Tensor, targets: Tensor) -> Tensor:
        believed = functional.pad(self.probabilities(logits.double()), (0, targets.shape[1] - len(self.labels)))
        return (believed - targets.double()).abs().amax(1)

    def flags(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return functional.pad(self.chosen(logits), (0, targets.shape[1] - len(self.labels))), targets

    def constant_logits(self, targets: Tensor) -> Tensor:
        return ((targets.sum(0) + 0.5) / (len(targets) + 1)).logit()


def labels_that_stand_alone(cells: Sequence[Cell]) -> tuple[str, ...]:
    """Such as "No comment", by an exact binomial test against how often the other labels have company."""
    from scipy.special import bdtr

    counts = Counter(label for cell in cells for label in cell)
    accompanied = _accompanied(cells)
    n_given = counts.total()
    n_accompanied = accompanied.total()

    def stands_alone(label: str) -> bool:
        usual_share = (n_accompanied - accompanied[label]) / max(n_given - counts[label], 1)
        chance = bdtr(accompanied[label], counts[label], usual_share)
        return bool(accompanied[label] <= _MOST_ACCOMPANIED * counts[label] and chance < _CHANCE_ALONE)

    return tuple(filter(stands_alone, sorted(counts)))


def _accompanied(cells: Sequence[Cell]) -> Counter[str]:
    """By label, its rows that have another too."""
    return Counter(label for cell in cells if len(cell) > 1 for label in cell)


def split_labels(cell: str, separators: str, known: Sequence[str] = ()) -> list[str]:
    """A separator inside brackets, or inside one of the `known` labels, belongs to its label."""
    in_label = f"[^{re.escape(separators)}]"
    longest_first = sorted((label for label in known if label in cell), key=len, reverse=True)
    whole = [rf"\s*{re.escape(label)}\s*(?!{in_label})" for label in longest_first]
    labels = re.findall("|".join([*whole, rf"(?:{_BRACKETED}|{in_label})+"]), cell)
    return [label.strip() for label in labels]


def check_positions_name_classes(task: MultiLabel) -> None:
    """Flags with no names would give a trained model the new classes 0, 1 and so on, beside its named ones."""
    if task.labels and not any(map(str.isdecimal, task.labels)):
        raise BranchFitError(
            f"the labels are a 0 or 1 for each class, but do not name the classes, such as {task.labels[0][:40]!r}: "
            "give lists of names, or a named column for each class"
        )


def is_set(column: str, cell: Value) -> bool:
    if (flag := FLAGS.get(str(cell).strip().casefold())) is None:
        raise BranchFitError(f"the label column {column!r} holds {str(cell)[:40]!r}: write 1 or 0")
    return flag
