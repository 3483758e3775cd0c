"""The classifier that `load` returns."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from branchfit_runtime.errors import BranchFitError
from branchfit_runtime.explanation import Explanation, tokens_of
from branchfit_runtime.file import ExportedFile
from branchfit_runtime.graphs import Floats, Graphs
from branchfit_runtime.tasks import TASKS
from branchfit_runtime.texts import Text, as_document, as_documents
from branchfit_runtime.tokenizer import TOKENIZERS

# Tokens times labels, for one text.
_MOST_CONTRIBUTIONS = 2_000_000


class Classifier:
    """An exported classifier, which threads may share. Get one from `branchfit_runtime.load`."""

    def __init__(self, file: ExportedFile, threads: int | None) -> None:
        description = file.description()
        if description["tokenizer"] not in TOKENIZERS:
            raise BranchFitError(
                f"{file.path} needs the tokenizer {description['tokenizer']!r}, which the runtime lacks: "
                "use BranchFiT itself, or give the graph its ids in ONNX Runtime"
            )
        self._fields, self._note = tuple(description["fields"]), description.get("note", "")
        self._task = TASKS[description["task"]["kind"]](description["task"])
        self._tokenizer = TOKENIZERS[description["tokenizer"]](file)
        self._graphs = Graphs(file, description, threads)

    @property
    def labels(self) -> list[str]:
        return list(self._task.labels)

    def predict(self, texts: Iterable[Text]) -> list[Any]:
        """For each text a label, a list of labels or a number, as the task has it."""
        return self._task.decide(self._logits(texts))

    def predict_proba(self, texts: Iterable[Text]) -> NDArray[np.float32]:
        """Probabilities [texts, labels], with columns in the order of `labels`."""
        return self._task.probabilities(self._logits(texts))

    def explain(self, text: Text) -> Explanation:
        """Why one text gets its scores, token by token."""
        document = as_document(text, self._fields, "the text")
        ids, most = self._tokenizer.encode(document), _MOST_CONTRIBUTIONS // len(self._task.labels)
        if len(ids) > most:
            raise BranchFitError(
                f"a text of {len(ids):,} tokens is over this head's limit of {most:,} to explain: split it"
            )
        by_field = dict(zip(self._fields, document, strict=True))
        spans = self._tokenizer.spans(document)
        outputs = self._graphs.explained(ids)
        labels = self._task.labels
        return Explanation(
            text=by_field,
            prediction=self._task.prediction(outputs["logits"]),
            exact="bias" in outputs,
            note=self._note,
            logits=dict(zip(labels, outputs["centred_logits"].tolist(), strict=True)),
            bias=dict(zip(labels, outputs["bias"].tolist(), strict=True)) if "bias" in outputs else None,
            tokens=tokens_of(by_field, spans, outputs["weights"], labels, outputs.get("contributions")),
            threshold=self._task.threshold,
            positive_label=self._task.positive_label,
        )

    def _logits(self, texts: Iterable[Text]) -> Floats:
        return self._graphs.logits([self._tokenizer.encode(own) for own in as_documents(texts, self._fields)])


def load(path: str | PathLike[str], threads: int | None = None) -> Classifier:
    """Load the file that `branchfit export` wrote. It runs on `threads` CPU threads, or on all cores."""
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise BranchFitError(f"threads is {threads!r}: give a whole number from 1, or None for all cores")
    file = ExportedFile(Path(path).expanduser())
    try:
        return Classifier(file, threads)
    except (BranchFitError, ImportError, MemoryError):
        raise
    # The errors of ONNX Runtime and of the tokenizers share no class.
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise file.damaged(f"does not load ({cause})") from None
