"""The classifier that `branchfit.load` returns."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from branchfit.data.readers.rows import checked_text
from branchfit.errors import BranchFitError
from branchfit.features.compute import Compute
from branchfit.inference.explanation import Explanation
from branchfit.inference.model import Model, only_head
from branchfit.store.head import SavedHead
from branchfit.text.tokenizer import Document

Text = str | Mapping[str, str]
"""A string or, for a model trained on several text columns, a mapping of those fields."""


class Classifier:
    """A trained classifier. Get one from `branchfit.load`."""

    def __init__(self, model: Model, heads: dict[str, SavedHead]) -> None:
        self._model, self._heads = model, heads

    @property
    def _head(self) -> SavedHead:
        return self._heads[only_head(self._heads, "load(..., head=NAME)")]

    @property
    def heads(self) -> list[str]:
        return list(self._heads)

    @property
    def labels(self) -> list[str]:
        return list(self._head.description.task.labels)

    def predict(self, texts: Iterable[Text]) -> list[Any]:
        """A label for each text."""
        return self._head.description.task.decide(self._logits(texts))

    def predict_proba(self, texts: Iterable[Text]) -> NDArray[np.float32]:
        """Probabilities [texts, labels], with columns in the order of `labels`."""
        return self._head.description.task.probabilities(self._logits(texts)).numpy()

    def explain(self, text: Text) -> Explanation:
        """Why one text gets its scores, token by token."""
        document = as_document(text, self._head.description.text, "the text")
        return self._model.explain([document], {"": self._head})[""][0]

    def _logits(self, texts: Iterable[Text]) -> Tensor:
        if isinstance(texts, str | bytes | Mapping) or hasattr(texts, "columns"):
            raise BranchFitError(f"a list of texts is needed, not one {type(texts).__name__}: pass [text], or a column")
        fields = self._head.description.text
        documents = [as_document(text, fields, f"text {index}") for index, text in enumerate(texts)]
        return self._model.logits(documents, {"": self._head})[""]


def as_document(text: object, fields: tuple[str, ...], place: str) -> Document:
    if isinstance(text, str) and len(fields) == 1:
        return (checked_text(text, place),)
    if isinstance(text, Mapping) and all(isinstance(text.get(field), str) for field in fields):
        return tuple(checked_text(text[field], place) for field in fields)
    wanted = "a string" if len(fields) == 1 else f"a mapping with the strings {', '.join(map(repr, fields))}"
    raise BranchFitError(f"{place} is {str(text)[:40]!r}, a {type(text).__name__}: give {wanted}")


def load(path: str | Path, head: str | None = None, device: str = "auto", precision: str = "auto") -> Classifier:
    """Load a classifier from a run folder or its `model/`.

    `head` chooses among several heads. `device` is `auto`, `cpu`, `cuda` or `cuda:N`. `precision` is
    `auto` for the fastest that the hardware has, or `fp32`.
    """
    model = Model(path, Compute.choose(device, precision))
    return Classifier(model, model.load_heads([] if head is None else [head]))
