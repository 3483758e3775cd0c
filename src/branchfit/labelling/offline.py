"""`suggest` and `audit`, for people who label in a spreadsheet or another tool."""

from collections.abc import Mapping, Sequence

from branchfit.cache import using
from branchfit.console import log, progress
from branchfit.data.labels.spellings import one_spelling
from branchfit.errors import BranchFitError, listing
from branchfit.labelling.doubts import Doubts, find_doubts, small_classes
from branchfit.labelling.embedding import Embedder
from branchfit.labelling.encoded import EncodedPool
from branchfit.labelling.labels import classes_in
from branchfit.labelling.pool import Pool, text_key
from branchfit.tasks.base import check_labels
from branchfit.tasks.cell import Cell
from branchfit.text.tokenizer import Document

MOST_SUGGESTED = 5000
_TEXTS_TO_SUGGEST_FROM, _FEWEST_TO_AUDIT = 10_000, 10


def suggest_rows(
    pool: Pool, classes: Mapping[str, str], task: str, count: int, pretrained: str, device: str
) -> list[int]:
    """Places in the pool, best first."""
    if not 0 < count <= MOST_SUGGESTED:
        raise BranchFitError(f"from 1 to {MOST_SUGGESTED:,} rows can be suggested at once, not {count:,}")
    if not pool.keys:
        raise BranchFitError("every text is empty, so there is none to suggest: check the texts")
    if len(pool.given) == len(pool.keys):
        raise BranchFitError("every text has a label, so there is none to suggest: add texts, or audit the labels")
    labels = {pool.places[key]: cell for key, cell in pool.given_as(classes).items()}
    texts = EncodedPool(pool, Embedder(pretrained, pool.documents, device), task)
    encode_rows(texts, min(len(pool.keys), _TEXTS_TO_SUGGEST_FROM + len(labels)))
    return texts.suggest(all_classes(list(labels.values()), classes), labels, (), count)


def audit_rows(
    documents: Sequence[Document],
    cells: Sequence[Cell],
    classes: Mapping[str, str],
    task: str,
    pretrained: str,
    device: str,
) -> Doubts:
    """One for each row, repeats included."""
    cells = one_spelling(cells, classes)
    classes = all_classes(cells, classes)
    keys = list(map(text_key, documents))
    # An empty text is no part of a pool, and yet its label can be wrong.
    distinct = dict(sorted(zip(keys, documents, strict=True)))
    if len(distinct) < _FEWEST_TO_AUDIT or len(set(map(str, cells))) < 2 or len(classes) < 2:
        raise BranchFitError(f"an audit needs {_FEWEST_TO_AUDIT} different texts, and two classes: label more")
    if small := small_classes(cells):
        log.warning(f"rows of {listing(sorted(small))} will be doubted even if they are right: label more of each")
    pool = Pool(list(distinct), list(distinct.values()), [], {}, len(distinct))
    texts = EncodedPool(pool, Embedder(pretrained, pool.documents, device), task)
    encode_rows(texts, len(pool.keys))
    learner = texts.learner(classes)
    assert learner is not None
    return find_doubts(learner, documents, texts.texts([pool.places[key] for key in keys]), cells)


def all_classes(cells: Sequence[Cell], named: Mapping[str, str]) -> dict[str, str]:
    """Those that are named, and those of the labels, with their descriptions."""
    classes = {name: "" for cell in cells for name in classes_in(cell)} | dict(named)
    check_labels(list(classes))
    return classes


def encode_rows(texts: EncodedPool, count: int) -> None:
    """At least the pool's first `count`, with a progress bar."""
    with using(texts.embedder.cache, float("inf")), progress("Encoding", count) as advance:
        while (before := texts.encoded) < count:
            texts.encode_more()
            advance(min(texts.encoded, count) - before, "texts")
