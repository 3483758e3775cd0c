"""The classifier that `load` returns."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .backward import Backward
from .errors import BranchFitError
from .excerpts import excerpted, with_spans
from .explanation import Explanation, tokens_of
from .file import ExportedFile
from .graphs import Graphs
from .hub_tokenizer import FRAME_FILE, RULES_FILE, BaseHubTokenizer, Frame
from .legibility import are_unread, unread_warning, why_unread
from .levels import Levels
from .limits import refuse_if_unanswerable
from .relevance import labels_to_explain, named_labels, plan_passes, tokens_and_bias
from .sentencepiece_tokenizer import MODEL_FILE, BaseSentencePieceTokenizer
from .tasks import TASKS, Floats
from .texts import Text, as_document, as_documents
from .tokenizer import BaseTokenizer, Ids


class Classifier:
    """An exported classifier, which threads may share. Get one from `branchfit_runtime.load`."""

    def __init__(self, file: ExportedFile, threads: int | None) -> None:
        description = file.description()
        self._tokenizer = _tokenizer_of(file, description["tokenizer"])
        self._fields = tuple(description["fields"])
        self._note = description.get("note", "")
        self._task = TASKS[description["task"]["kind"]](description["task"])
        self._graphs = Graphs(file, description, threads)
        self._backward = Backward(file, description, threads) if description.get("relevance") else None
        self._lacks_backward = "relevance" in description and self._backward is None
        self._head = description.get("head", "label")
        self._levels = Levels(file, description, self._graphs, threads) if "taxonomy" in description else None

    @property
    def labels(self) -> list[str]:
        return list(self._task.labels)

    def predict(self, texts: Iterable[Text]) -> list[Any]:
        """For each text a label, a list of labels or a number, as the task has it."""
        return self._task.decide(self._logits(texts))

    def predict_heads(self, texts: Iterable[Text]) -> dict[str, list[Any]]:
        """The labels by head. A file from a taxonomy gives every level, always as a possible path."""
        if self._levels is None:
            return {self._head: self._task.decide(self._logits(texts))}
        return self._levels.decide(self._encoded(texts, stacklevel=3))

    def predict_proba(self, texts: Iterable[Text]) -> NDArray[np.float32]:
        """Probabilities [texts, labels], with columns in the order of `labels`."""
        return self._task.probabilities(self._logits(texts))

    def unread(self, texts: Iterable[Text]) -> NDArray[np.bool_]:
        """Which texts the encoder cannot read, so that their predictions are guesses."""
        return np.array(are_unread(self._tokenizer, as_documents(texts, self._fields)), bool)

    def explain(self, text: Text, label: str | Sequence[str] | None = None) -> Explanation:
        """Why one text gets its scores, word by word: for the likeliest classes, and for any named in `label`."""
        if self._lacks_backward:
            raise BranchFitError(
                "this architecture's explanations could not be exported: explain with BranchFiT itself"
            )
        document = as_document(text, self._fields, "the text")
        [whole] = self._tokenizer.encode([document])
        asked = named_labels(label)
        [ids] = excerpted([whole], self._graphs.excerpts)
        refuse_if_unanswerable(len(ids), asked, self._task.labels)
        _, spans = with_spans(whole, self._tokenizer.spans(document), self._graphs.excerpts)
        outputs = self._graphs.read_in_parts(ids) if self._backward else self._graphs.explained(ids)
        decisive = self._levels.logits([whole])[self._head][0] if self._levels else outputs["logits"]
        explanation = Explanation(
            text=dict(zip(self._fields, document, strict=True)),
            prediction=self._task.prediction(decisive),
            exact="bias" in outputs,
            note=self._note,
            logits=self._by_label(outputs["centred_logits"]),
            bias=None,
            tokens=[],
            notice=why_unread(self._tokenizer, document, whole),
            threshold=self._task.threshold,
            positive_label=self._task.positive_label,
            thresholds=dict(self._task.thresholds),
            alone=list(self._task.alone),
            unread_tokens=len(whole) - len(ids),
        )
        if self._backward is None:
            tokens = tokens_of(explanation.text, spans, outputs["weights"], self.labels, outputs.get("contributions"))
            return replace(
                explanation, tokens=tokens, bias=self._by_label(outputs["bias"]) if "bias" in outputs else None
            )
        labels = labels_to_explain(explanation.logits, explanation.prediction, asked)
        plan = plan_passes(labels, self._task.targets(labels))
        attention, by_pass = self._backward.relevance(ids, outputs, plan.targets)
        logits = {label: explanation.logits[label] for label in labels}
        relevance = by_pass @ plan.mixing
        tokens, bias = tokens_and_bias(explanation.text, spans, logits, self._starting_point, relevance, attention)
        return replace(explanation, tokens=tokens, bias=bias)

    @cached_property
    def _starting_point(self) -> dict[str, float]:
        [empty] = self._tokenizer.encode([("",) * len(self._fields)])
        return self._by_label(self._graphs.read_in_parts(empty)["centred_logits"])

    def _by_label(self, values: Floats) -> dict[str, float]:
        return dict(zip(self._task.labels, values.tolist(), strict=True))

    def _logits(self, texts: Iterable[Text]) -> Floats:
        encoded = self._encoded(texts, stacklevel=4)
        return self._levels.logits(encoded)[self._head] if self._levels else self._graphs.logits(encoded)

    def _encoded(self, texts: Iterable[Text], stacklevel: int) -> list[Ids]:
        documents = as_documents(texts, self._fields)
        encoded = self._tokenizer.encode(documents)
        n_unread = sum(are_unread(self._tokenizer, documents, encoded))
        if n_unread:
            warnings.warn(unread_warning(n_unread, len(documents)), stacklevel=stacklevel)
        return encoded


def _tokenizer_of(file: ExportedFile, kind: str) -> BaseTokenizer:
    if kind == "sentencepiece":
        return BaseSentencePieceTokenizer(file.attached(MODEL_FILE))
    if kind == "hub":
        return BaseHubTokenizer(file.attached(RULES_FILE).decode(), Frame.from_json(file.attached(FRAME_FILE)))
    raise BranchFitError(
        f"{file.path} needs the tokenizer {kind!r}, which the runtime lacks: "
        "use BranchFiT itself, or give the graph its ids in ONNX Runtime"
    )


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
