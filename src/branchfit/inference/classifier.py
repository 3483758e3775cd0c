"""The classifier that `branchfit.fit` and `branchfit.load` return."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from branchfit.errors import BranchFitError
from branchfit.features.compute import Compute
from branchfit.files import TemporaryFolder, atomic, file_digest
from branchfit.inference.explanation import Explanation
from branchfit.inference.model import Model, only_head
from branchfit.inference.texts import Text, as_document, text_list
from branchfit.store.head import SavedHead, head_paths, save_head
from branchfit.store.tensors import DamagedFileError


class Classifier:
    """A trained classifier. Get one from `branchfit.fit` or `branchfit.load`."""

    _temporary: TemporaryFolder | None = None
    """A fitted model's files, which last as long as it does."""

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

    @property
    def scores(self) -> dict[str, float]:
        """Those of the run that trained it, keyed as in `metrics.json`. Empty for a model outside its run's folder."""
        path = self._model.folder.parent / "metrics.json"
        if self._model.folder.name != "model" or not path.is_file():
            return {}
        # The run's record holds their checksum, except in release 0.1.
        record = path.with_name("run.json")
        if (
            record.is_file()
            and b'"metrics"' in (noted := record.read_bytes())
            and file_digest(path).encode() not in noted
        ):
            raise DamagedFileError(path)
        return dict(json.loads(path.read_bytes()))

    def save(self, path: str | Path, overwrite: bool = False) -> Self:
        """Write a model folder with these heads, which `branchfit.load` and every command can open."""
        path = Path(path).expanduser()
        present = {own.name for own in path.iterdir()} if path.is_dir() else set()
        if path.is_file() or present - ({"encoder", "heads"} if overwrite else set()):
            raise BranchFitError(f"{path} is not empty: choose a new folder, or replace a model with overwrite=True")
        with atomic(path.resolve()) as scratch:
            self._model.saved.copy_to(scratch / "encoder")
            for name, file in head_paths(scratch, self._heads).items():
                save_head(file, self._heads[name])
        return self

    def predict(self, texts: Iterable[Text]) -> list[Any]:
        """A label for each text. Labels are text, even where training had numbers."""
        return self._head.description.task.decide(self._logits(texts))

    def predict_proba(self, texts: Iterable[Text]) -> NDArray[np.float32]:
        """Probabilities [texts, labels], with columns in the order of `labels`."""
        return self._head.description.task.probabilities(self._logits(texts)).numpy()

    def explain(self, text: Text) -> Explanation:
        """Why one text gets its scores, token by token."""
        document = as_document(text, self._head.description.text, "the text")
        return self._model.explain([document], {"": self._head})[""][0]

    def _logits(self, texts: Iterable[Text]) -> Tensor:
        fields = self._head.description.text
        documents = [as_document(text, fields, f"text {index}") for index, text in enumerate(text_list(texts))]
        return self._model.logits(documents, {"": self._head})[""]


def load(path: str | Path, head: str | None = None, device: str = "auto", precision: str = "auto") -> Classifier:
    """Load a classifier from a run folder or its `model/`.

    `head` chooses among several heads. `device` is `auto`, `cpu`, `cuda` or `cuda:N`. `precision` is
    `auto` for the fastest that the hardware has, or `fp32`.
    """
    model = Model(path, Compute.choose(device, precision))
    return Classifier(model, model.load_heads([] if head is None else [head]))


def load_temporary(folder: TemporaryFolder, device: str, precision: str = "auto") -> Classifier:
    classifier = load(folder.path, device=device, precision=precision)
    classifier._temporary = folder
    return classifier
