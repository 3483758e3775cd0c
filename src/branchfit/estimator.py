"""The scikit-learn estimator."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.preprocessing import MultiLabelBinarizer
from sklearn.utils import RegressorTags, Tags
from sklearn.utils.validation import check_is_fitted

from branchfit.errors import BranchFitError
from branchfit.files import TemporaryFolder
from branchfit.inference.classifier import load_temporary
from branchfit.inference.explanation import Explanation
from branchfit.inference.given_labels import label_values, refuse_continuous
from branchfit.inference.texts import Text, text_list, training_documents
from branchfit.tasks.cell import as_value


class BranchFitClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """`stage=classifier` as a scikit-learn estimator.

    Each argument is the setting of that name in docs/settings.md, and None leaves its default.
    `settings` holds any others, such as `{"head.agg": [50, 1]}`. Texts are a list, an array or a
    series, or a data frame with a column for each field. After `fit`, `scores_` has the validation scores,
    and those of any `baselines`, keyed as in `metrics.json`.
    """

    # For estimators that release 0.1 pickled.
    baselines: list[str] | None = None

    def __init__(
        self,
        pretrained: str | Path | list[str] | None = "bundled",
        head: str = "branching",
        *,
        task: str = "single_label",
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
        self.pretrained, self.head, self.task, self.layers = pretrained, head, task, layers
        self.schedule, self.lr, self.epochs, self.holdout = schedule, lr, epochs, holdout
        self.class_weights, self.seed, self.device, self.precision = class_weights, seed, device, precision
        self.settings, self.baselines = settings, baselines

    def fit(self, X: Any, y: Any) -> Self:
        from branchfit.training.in_process import train_on_rows

        (fields, documents), (classes, cells) = training_documents(X), self._labels(y)
        if len(cells) != len(documents) or not cells:
            raise BranchFitError(f"there are {len(documents):,} texts and {len(cells):,} labels: give one for each")
        folder = TemporaryFolder()
        rows = zip(documents, cells, strict=True)
        self.scores_ = train_on_rows(fields, rows, self._overrides(), self.device, folder.path)
        self.model_ = load_temporary(folder, self.device, self.precision, self.settings)
        if classes is not None:
            self.classes_ = classes
        return self

    def _labels(self, y: Any) -> tuple[NDArray[Any] | None, list[Any]]:
        """The classes as given, and each row's label as a file would hold it."""
        if not hasattr(y, "toarray"):
            _refuse_missing(y)
        if self.task == "multi_label":
            self._indicators = np.ndim(y) == 2 if hasattr(y, "shape") else _are_flags(y)
            if self._indicators:
                flags = np.asarray(y.toarray() if hasattr(y, "toarray") else y)
                if not np.isin(flags, (0, 1)).all():
                    raise BranchFitError(
                        "a matrix of labels holds only 0 and 1: or give a list of labels for each text"
                    )
                classes = np.asarray(getattr(y, "columns", range(flags.shape[1])))
                return classes, [_names(classes[row != 0]) for row in flags]
            if any(isinstance(row, str) for row in y):
                raise BranchFitError("multi_label needs a list of labels for each text, or a matrix of 0 and 1")
            return MultiLabelBinarizer().fit(y).classes_, [_names(np.asarray(list(row))) for row in y]
        values = np.asarray(y)
        if values.ndim != 1 and values.shape[1:] != (1,):
            raise BranchFitError("y holds several labels for each text: give one, or use task='multi_label'")
        if self.task == "regression":
            return None, _names(values.ravel())
        refuse_continuous(label_values(values.ravel()))
        return np.unique(values), _names(values.ravel())

    def _overrides(self) -> dict[str, Any]:
        weights = self.class_weights
        if isinstance(weights, Mapping):
            weights = {str(as_value(label)): weight for label, weight in weights.items()}
        chosen = {
            "layers": self.layers,
            "schedule": self.schedule,
            "schedule.lr": self.lr,
            "schedule.epochs": self.epochs,
            "data.holdout": self.holdout,
            "task.class_weights": weights,
        }
        always: dict[str, Any] = {"task": self.task, "seed": self.seed, "trainer.precision": self.precision}
        always["baselines"] = self.baselines or []
        # Left out at their defaults, so that an experiment or an encoder in `settings` can choose them.
        always |= {} if self.pretrained == "bundled" else {"pretrained": self.pretrained}
        always |= {} if self.head == "branching" else {"head": self.head}
        return always | {key: value for key, value in chosen.items() if value is not None} | (self.settings or {})

    def predict(self, X: Any) -> NDArray[Any]:
        """Labels in the form that `fit` was given them, or values."""
        check_is_fitted(self, "model_")
        decided = self.model_.predict(text_list(X))
        if self.task == "regression":
            return np.array(decided)
        places = {name: place for place, name in enumerate(_names(self.classes_))}
        if self.task == "single_label":
            return np.asarray(self.classes_[[places[label] for label in decided]])
        if self._indicators:
            return np.array([[name in labels for name in places] for labels in decided], int).reshape(-1, len(places))
        lists = (self.classes_[sorted(places[label] for label in labels)].tolist() for labels in decided)
        return np.fromiter(lists, object, len(decided))

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Probabilities [texts, classes], with columns in the order of `classes_`."""
        check_is_fitted(self, "model_")
        known = dict(zip(self.model_.labels, self.model_.predict_proba(texts := text_list(X)).T, strict=True))
        found = np.stack([known.get(name, np.zeros(len(texts))) for name in _names(self.classes_)], 1, dtype=np.float64)
        # They sum to 1 in fp32, which scikit-learn's check of fp64 finds too rough.
        return found / found.sum(1, keepdims=True) if self.task == "single_label" else found

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy, of whole label sets for `multi_label`; or R² for `regression`."""
        predicted = self.predict(X)
        if self.task == "multi_label" and not self._indicators:
            right = [set(ours) == set(theirs) for ours, theirs in zip(predicted, y, strict=True)]
            return float(np.average(right, weights=sample_weight))
        measure = r2_score if self.task == "regression" else accuracy_score
        return float(measure(y, predicted, sample_weight=sample_weight))

    def explain(self, text: Text, label: str | Sequence[str] | None = None) -> Explanation:
        check_is_fitted(self, "model_")
        return self.model_.explain(text, label)

    def save(self, path: str | Path, overwrite: bool = False) -> Self:
        """Write a model folder, which `branchfit.load` and every command can open."""
        check_is_fitted(self, "model_")
        self.model_.save(path, overwrite)
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "model_"}
        if hasattr(self, "model_"):
            folder = self.model_._model.folder
            files = filter(Path.is_file, folder.rglob("*"))
            state["_files"] = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        files = state.pop("_files", {})
        self.__dict__.update(state)
        if files:
            folder = TemporaryFolder()
            for name, content in files.items():
                (folder.path / name).parent.mkdir(parents=True, exist_ok=True)
                (folder.path / name).write_bytes(content)
            self.model_ = load_temporary(folder, self.device, self.precision, self.settings)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = True
        tags.classifier_tags.multi_label = self.task == "multi_label"
        if self.task == "regression":
            tags.estimator_type, tags.classifier_tags, tags.regressor_tags = "regressor", None, RegressorTags()
        return tags


def _refuse_missing(y: Any) -> None:
    # As objects, since NumPy would turn a NaN among strings into "nan".
    rows = np.asarray(y, object) if hasattr(y, "shape") else y
    for index, value in enumerate(map(as_value, rows)):
        only = value[0] if isinstance(value, list) and len(value) == 1 else value
        if isinstance(only, str) and not only.strip():
            raise BranchFitError(f"text {index} has no label: give it one, or drop the row")


def _are_flags(rows: Any) -> bool:
    """Whether nested lists are a matrix of 0 and 1, rather than each text's labels."""
    widths = set(map(len, rows))
    return len(widths) == 1 and min(widths) > 1 and all(flag in (0, 1) for row in rows for flag in row)


def _names(labels: NDArray[Any]) -> list[str]:
    return [str(as_value(label)) for label in labels.tolist()]
