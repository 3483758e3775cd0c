"""A pool's texts as far as they are encoded, and what the loop's model makes of them."""

import threading
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch

from branchfit.fitting.parts.weighing import Embedded
from branchfit.labelling.choosing import Opinion, choose
from branchfit.labelling.classifier import FeatureSpace, Learner, LoopClassifier
from branchfit.labelling.embedding import Embedder
from branchfit.labelling.labels import classes_in
from branchfit.labelling.pool import Pool, new_task
from branchfit.nn.terms import unit_centred
from branchfit.tasks.cell import Cell
from branchfit.text.tokenizer import Ids

_FIRST_CHUNK = 200
_CHUNK = 1000
_SPACE_TEXTS = 5000
# Each choice is among this many rows, drawn afresh, so that its cost does not grow with the pool.
_ROWS_CONSIDERED = 10_000


class EncodedPool:
    """Rows are places in the pool. Threads may share it."""

    def __init__(self, pool: Pool, embedder: Embedder, task: str) -> None:
        self.pool, self.embedder, self.task = pool, embedder, task
        self.encoded = 0
        """The rows before this one are, and any later ones that were asked for."""
        self._means = torch.zeros(len(pool.keys), embedder.width)
        self._tokens: dict[int, Ids] = {}
        self._space: FeatureSpace | None = None
        self._names: tuple[dict[str, str], Embedded] | None = None
        self._learning = threading.Lock()

    @property
    def complete(self) -> bool:
        return self.encoded == len(self.pool.keys)

    def encode_more(self) -> None:
        rows = range(self.encoded, min(self.encoded + (_CHUNK if self.encoded else _FIRST_CHUNK), len(self.pool.keys)))
        self.texts(rows)
        self.encoded = rows.stop

    def texts(self, rows: Sequence[int]) -> Embedded:
        """Those that are not encoded yet go ahead of the rest."""
        missing = [row for row in rows if row not in self._tokens]
        for start in range(0, len(missing), _CHUNK):
            chunk = missing[start : start + _CHUNK]
            documents = [self.pool.documents[row] for row in chunk]
            self._means[chunk], tokens = self.embedder.embed(documents, keep=len(chunk) >= _FIRST_CHUNK)
            self._tokens.update(zip(chunk, tokens, strict=True))
        return Embedded(self._means[list(rows)], [self._tokens[row] for row in rows])

    def space(self) -> FeatureSpace:
        with self._learning:
            size = min(max(self.encoded, _FIRST_CHUNK), _SPACE_TEXTS, len(self.pool.keys))
            if not self._space or len(self._space.sample.tokens) < size:
                self._space = FeatureSpace.of(self.texts(range(size)))
            return self._space

    def learner(self, classes: Mapping[str, str]) -> Learner | None:
        if len(classes) < 2:
            return None
        if not (names := self._names) or names[0] != classes:
            names = self._names = dict(classes), self.embedder.names(classes)
        return Learner(new_task(self.task, classes), self.space(), names[1])

    def fit(self, classes: Mapping[str, str], labels: Mapping[int, Cell]) -> LoopClassifier | None:
        """None with fewer than two classes."""
        learner = self.learner(classes)
        return learner.fit(self.texts(list(labels)), learner.task.targets(list(labels.values()))) if learner else None

    def suggest(
        self, classes: Mapping[str, str], labels: Mapping[int, Cell], passed: Collection[int], count: int, seed: int = 0
    ) -> list[int]:
        """The best rows to label next, of those that have no label and are not among the `passed`."""
        classifier = self.fit(classes, labels)
        labelled = self.texts(list(labels))
        centre = self.space().centre
        free = np.setdiff1d(np.arange(self.encoded), [*labels, *passed])
        rows = np.random.default_rng([seed, len(labels)]).permutation(free)[: max(_ROWS_CONSIDERED, 2 * count)].tolist()
        if not rows:
            return []
        candidates = self.texts(rows)
        opinion = None
        if classifier:
            rows_of = Counter(name for cell in labels.values() for name in classes_in(cell))
            counts = torch.tensor([rows_of[name] for name in classifier.task.labels])
            opinion = Opinion(classifier.task, classifier.logits(candidates), counts)
        chosen = choose(unit_centred(candidates.means, centre), unit_centred(labelled.means, centre), opinion, count)
        return [rows[at] for at in chosen]

    def nearest(self, query: str, count: int) -> list[int]:
        """The encoded rows that are most like this text in meaning."""
        centre, means = self.space().centre, self._means[: self.encoded]
        wanted = unit_centred(self.embedder.embed([(query,)]).means, centre)[0]
        likeness = torch.cat([unit_centred(part, centre) @ wanted for part in means.split(_ROWS_CONSIDERED)])
        return list(likeness.topk(min(count, len(means))).indices.tolist())
