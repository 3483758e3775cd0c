"""The scikit-learn estimator."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import r2_score
from sklearn.utils import RegressorTags, Tags
from sklearn.utils.validation import check_is_fitted

from branchfit import api
from branchfit.data.labelled import labelled
from branchfit.data.table import GivenLabels, Table, reading_task
from branchfit.data.texts import Text, as_list, text_list
from branchfit.errors import BranchFitError
from branchfit.inference.explanation import Explanation
from branchfit.tasks.cell import FLAGS, as_value, is_blank


class BranchFitClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """`branchfit.fit` as a scikit-learn estimator. It takes the same texts and labels, and gives the same model.

    Each argument is the setting of that name in docs/settings.md, and None leaves the choice to `fit`. With a `head`,
    the other settings have the defaults of `stage=classifier` instead. `settings` holds any others, such as
    `{"head.agg": [50, 1]}`. After `fit`, `model_` is the `Classifier`, and `scores_` has the validation scores and
    those of any `baselines`, keyed as in `metrics.json`.
    """

    def __init__(
        self,
        pretrained: str | Path | list[str] | None = "auto",
        head: str | None = None,
        *,
        task: str | None = None,
        layers: str | None = None,
        schedule: str | None = None,
        lr: float | None = None,
        epochs: float | None = None,
        holdout: float | None = None,
        class_weights: str | dict[Any, float] | None = None,
        seed: int = 0,
        device: str = "auto",
        precision: str = "auto",
        settings: dict[str, Any] | None = None,
        baselines: list[str] | None = None,
    ) -> None:
        self.pretrained = pretrained
        self.head = head
        self.task = task
        self.layers = layers
        self.schedule = schedule
        self.lr = lr
        self.epochs = epochs
        self.holdout = holdout
        self.class_weights = class_weights
        self.seed = seed
        self.device = device
        self.precision = precision
        self.settings = settings
        self.baselines = baselines

    def fit(self, X: Any, y: Any) -> Self:
        settings = self._settings()
        texts = text_list(X)
        labels: Any = GivenLabels.of(y)
        table = Table.of(texts, labels, reading_task(self.task, settings))
        pretrained: Any = None if "encoder" in settings and self.pretrained == "auto" else self.pretrained
        self.model_ = api.fit(
            texts, labels, task=table.kind, pretrained=pretrained, seed=self.seed, device=self.device, settings=settings
        )
        self.scores_ = self.model_.scores
        self._kind = table.kind
        columns = _matrix_columns(labels, table)
        self._is_matrix = bool(columns)
        if table.task.has_classes:
            classes = {str(column): column for column in columns} or _classes(labels, table, self.model_.labels)
            self._names = list(classes)
            self.classes_ = np.asarray(list(classes.values()))
        return self

    def _settings(self) -> dict[str, Any]:
        """Only those that were set, by dotted key."""
        weights = self.class_weights
        if isinstance(weights, Mapping):
            weights = {str(as_value(label)): weight for label, weight in weights.items()}
        arguments = {
            "head": self.head,
            "layers": self.layers,
            "schedule": self.schedule,
            "schedule.lr": self.lr,
            "schedule.epochs": self.epochs,
            "data.holdout": self.holdout,
            # Otherwise `fit` cross-validates, whatever the share.
            "data.folds": "auto" if self.holdout else None,
            "task.class_weights": weights,
            "trainer.precision": None if self.precision == "auto" else self.precision,
            "baselines": self.baselines,
        }
        settings = {key: value for key, value in arguments.items() if value is not None} | (self.settings or {})
        if "head" in settings or "encoder" in settings:
            return {"experiment": None, "baselines": []} | settings
        if settings.get("schedule") in ("gradual", "full") or "schedule.phases" in settings:
            # `fit`'s other baseline is refused on an encoder that the labels train.
            return {"baselines": ["tfidf"]} | settings
        return settings

    def predict(self, X: Any) -> NDArray[Any]:
        """Labels in the form that `fit` was given them, or values."""
        check_is_fitted(self, "model_")
        decided = self.model_.predict(X)
        if self._kind == "regression":
            return np.array(decided)
        places = {name: place for place, name in enumerate(self._names)}
        if self._kind == "single_label":
            return np.asarray(self.classes_[[places[label] for label in decided]])
        if self._is_matrix:
            return np.array([[name in labels for name in places] for labels in decided], int).reshape(-1, len(places))
        lists = (self.classes_[sorted(places[label] for label in labels)].tolist() for labels in decided)
        return np.fromiter(lists, object, len(decided))

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Probabilities [texts, classes], with columns in the order of `classes_`."""
        check_is_fitted(self, "model_")
        learned = self.model_.predict_proba(X)
        by_name = dict(zip(self.model_.labels, learned.T, strict=True))
        never = np.zeros(len(learned))
        probabilities = np.stack([by_name.get(name, never) for name in self._names], 1, dtype=np.float64)
        if self._kind == "single_label":
            # They sum to 1 in fp32, which scikit-learn's check of fp64 finds too rough.
            probabilities /= probabilities.sum(1, keepdims=True)
        return probabilities

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy, of whole label sets for `multi_label`; or R² for `regression`. Unlabelled texts do not count."""
        check_is_fitted(self, "model_")
        texts = text_list(X)
        labels = GivenLabels.of(y)
        rows = self.model_._labelled(texts, _as_flags_of(self._names, labels) if self._is_matrix else labels)
        predicted = self.model_.predict([texts[number] for number in rows.numbers])
        weights = None if sample_weight is None else np.asarray(sample_weight)[rows.numbers]
        if self._kind == "regression":
            return float(r2_score(np.array(rows.cells, float), predicted, sample_weight=weights))
        if self._kind == "multi_label":
            predicted = list(map(sorted, predicted))
        is_right = [ours == theirs for ours, theirs in zip(predicted, rows.cells, strict=True)]
        return float(np.average(is_right, weights=weights))

    def explain(self, text: Text, label: str | Sequence[str] | None = None) -> Explanation:
        check_is_fitted(self, "model_")
        return self.model_.explain(text, label)

    def save(self, path: str | Path, overwrite: bool = False) -> Self:
        """Write a model folder, which `branchfit.load` and every command can open."""
        check_is_fitted(self, "model_")
        self.model_.save(path, overwrite)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = True
        tags.classifier_tags.multi_label = self.task in (None, "multi_label")
        if self.task == "regression":
            tags.estimator_type, tags.classifier_tags, tags.regressor_tags = "regressor", None, RegressorTags()
        return tags


def _items(label: Any) -> list[Any]:
    """A row's labels, as the caller gave them."""
    return as_list(label) if isinstance(as_value(label), list) else [label]


def _matrix_columns(labels: GivenLabels, table: Table) -> Sequence[str | int]:
    """Empty unless the labels were read as a 0 or 1 for each class."""
    if labels.has_flag_columns(table.task):
        return labels.names
    for row in table.rows if table.kind == "multi_label" else ():
        items = [str(as_value(item)) for item in _items(labels.rows[row.number][0])]
        # Nested lists can hold flags or classes. The parser has turned flags into positions.
        if items[1:] and all(item and item in FLAGS for item in items) and set(items) != set(row.cells[0] or ()):
            return range(len(items))
    return ()


def _as_flags_of(classes: Sequence[str], labels: GivenLabels) -> GivenLabels:
    """A matrix whose columns have no names has them in the order of `classes_`."""
    if any(isinstance(name, str) for name in labels.names):
        return labels
    unlabelled = [None] * len(classes)
    rows = labels.rows
    if not labels.names:
        rows = [unlabelled if is_blank(as_value(label)) else _items(label) for [label] in rows]
    if any(len(row) != len(classes) for row in rows):
        raise BranchFitError(f"it was fitted on a matrix: give a 0 or 1 for each of its {len(classes):,} classes")
    return GivenLabels(rows, tuple(classes))


def _classes(labels: GivenLabels, table: Table, learned: Sequence[str]) -> dict[str, Any]:
    """From the model's name for each class to the class as the caller gave it, in scikit-learn's order."""
    given: dict[str, Any] = {}
    for row in table.rows:
        for item in _items(labels.rows[row.number][0]):
            given.setdefault(str(as_value(item)), item)
    names = {name for cell in labelled(table.rows).cells for name in table.task.classes(cell)}.union(learned)
    # An array holds one type, so beside a string every class is its name.
    if any(isinstance(given.get(name, name), str) for name in names):
        return {name: name for name in sorted(names)}
    return {name: given[name] for name in sorted(names, key=given.__getitem__)}
