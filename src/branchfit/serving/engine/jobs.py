"""A request as work: its texts' tokens, the heads that it asked for, and the results so far."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

from torch import Tensor

from branchfit.features.pooling import read_outputs
from branchfit.features.states import MemoryStates
from branchfit.inference.answers import PLAIN, Answerer, PredictOptions
from branchfit.inference.explanation import Explanation, explain_states
from branchfit.inference.taxonomy import heads_to_read, joined_outputs
from branchfit.nn.encoders.base import LayerKey
from branchfit.nn.readout import Outputs
from branchfit.runtime.excerpts import Excerpts, excerpted
from branchfit.store.head import SavedHead
from branchfit.tasks.base import finite
from branchfit.text.tokenizer import Document, Ids, Span

Result = dict[str, Any] | Explanation | Outputs
Rows = list[dict[str, Result]]
"""For each text, the results by head."""


class Sharing:
    """Those of a job's heads that read the same tokens of each text."""

    def __init__(self, heads: Mapping[str, SavedHead]) -> None:
        self.heads = heads
        self.keys = {key for head in heads.values() for key in head.readout.selection.keys}
        self.adapters = {key.adapter for key in self.keys}


class Job:
    def __init__(
        self,
        heads: Mapping[str, SavedHead],
        documents: Sequence[Document],
        encoded: Sequence[Ids],
        spans: Sequence[list[Span]] | None = None,
        options: PredictOptions = PLAIN,
        raw: bool = False,
        labels: Sequence[str] = (),
    ) -> None:
        """With `spans`, the results are explanations, which alone need `documents`. With `raw`, they are outputs.

        `labels` are explained as well as the likeliest, by each head that has them.
        """
        self.options, self.raw, self.labels = options, raw, labels
        self.documents, self.spans = documents, spans
        self.asked = heads
        self.heads = heads if spans is not None else heads_to_read(heads)
        """With the other levels of their taxonomies."""
        self._relatives = {relative.readout for head in heads.values() for relative in head.relatives.values()}
        by_excerpts: dict[Excerpts | None, dict[str, SavedHead]] = defaultdict(dict)
        for name, head in self.heads.items():
            # The explainer cuts a text down by itself, along with its spans.
            by_excerpts[head.description.excerpts if spans is None else None][name] = head
        self._texts = len(encoded)
        self.encoded = [ids for excerpts in by_excerpts for ids in excerpted(encoded, excerpts)]
        """Every text as the first heads that share their tokens read it, then as the next do, and so on."""
        self.sharing = [sharing for sharing in map(Sharing, by_excerpts.values()) for _ in encoded]
        """For each of `encoded`."""
        self.tokens = sum(map(len, self.encoded))
        self.unread = sorted(range(len(self.encoded)), key=lambda index: len(self.encoded[index]))
        """Taken from the end, so that texts of like length are read together."""
        self.result: Future[Rows] = Future()
        self.novel: Counter[str] = Counter()
        """How many of its texts each head found novel."""
        self._results: dict[tuple[int, str], Result] = {}
        self._finish_if_whole()

    def record(self, index: int, name: str, result: Result) -> None:
        self._results[index % self._texts, name] = result
        self._finish_if_whole()

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self.result.set_exception(error)

    def _finish_if_whole(self) -> None:
        if len(self._results) < self._texts * len(self.heads):
            return
        if self.encoded and self.spans is None:
            self._join_levels()
        rows = [{name: self._results[index, name] for name in self.asked} for index in range(self._texts)]
        # The client may have left, which cancels the result.
        with suppress(InvalidStateError):
            self.result.set_result(rows)

    def waits_for_others(self, name: str) -> bool:
        """Whether this head's results are outputs, until all levels of its taxonomy have read every text."""
        return name not in self.asked or bool(self.asked[name].relatives) or self.heads[name].readout in self._relatives

    def _join_levels(self) -> None:
        texts = range(self._texts)
        outputs = {
            name: Outputs.joined(cast(Outputs, self._results[index, name]) for index in texts)
            for name in filter(self.waits_for_others, self.heads)
        }
        levels = {name: head for name, head in self.asked.items() if name in outputs}
        for name, joined in joined_outputs(levels, outputs).items():
            for index, prediction in enumerate(Answerer(levels[name], self.options).predictions(joined)):
                self._results[index, name] = prediction


@dataclass(eq=False)
class Text:
    """One text of a job, on its way through the encoder."""

    job: Job
    index: int
    states: dict[LayerKey, Tensor] = field(default_factory=dict)
    """Each [tokens, width]."""
    whole: bool = False

    @property
    def ids(self) -> Ids:
        return self.job.encoded[self.index]

    @property
    def sharing(self) -> Sharing:
        return self.job.sharing[self.index]

    def __len__(self) -> int:
        return len(self.ids)


def respond(texts: Sequence[Text], widths: Sequence[int]) -> None:
    """Give texts that have been read to the heads that their jobs asked for. `widths` are the encoder's."""
    groups: dict[tuple[str, object], list[Text]] = defaultdict(list)
    for text in texts:
        for name, head in text.sharing.heads.items():
            # By identity too: two jobs may hold a head from before and after its file was replaced.
            job = text.job
            groups[
                name, (id(head.readout), job.spans is None, job.options, job.raw, job.waits_for_others(name))
            ].append(text)
    for (name, _), group in groups.items():
        _answer(name, group, widths)


def _answer(name: str, texts: list[Text], widths: Sequence[int]) -> None:
    """A fault, in the head or in one text, fails only the jobs that meet it on their own."""
    try:
        results = _results(name, texts, widths)
    except Exception as error:
        if len(jobs := {text.job for text in texts}) == 1:
            texts[0].job.fail(error)
        else:
            for job in jobs:
                _answer(name, [text for text in texts if text.job is job], widths)
    else:
        for text, result in zip(texts, results, strict=True):
            text.job.record(text.index, name, result)


def _results(name: str, texts: list[Text], widths: Sequence[int]) -> Sequence[Result]:
    """The texts' jobs all ask the same of the same head."""
    job, head = texts[0].job, texts[0].job.heads[name]
    layers = [{key: text.states[key] for key in head.readout.selection.keys} for text in texts]
    states = MemoryStates([text.ids for text in texts], dict(enumerate(layers)), widths)
    spans = [text.job.spans[text.index] for text in texts if text.job.spans is not None]
    if spans:
        return explain_states(states, [head], [text.job.documents[text.index] for text in texts], spans)[0]
    everything = range(len(texts))
    [outputs] = read_outputs(states, everything, [head.readout], means=job.raw or head.summary is not None)
    finite(outputs.logits)
    results: Sequence[Result]
    if job.raw or job.waits_for_others(name):
        results = [outputs.rows([at]) for at in everything]
    else:
        results = Answerer(head, job.options).predictions(outputs)
    if head.summary and not job.raw:
        for text, novelty in zip(texts, head.summary.novelty(outputs).tolist(), strict=True):
            text.job.novel[name] += novelty > 1
    return results
