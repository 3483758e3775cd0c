"""What BranchFiT is compared with. None of it uses BranchFiT's code."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_union
from sklearn.preprocessing import normalize

from benchmarks.common.commands import measure
from benchmarks.suite.cells import Cell, write_rows
from benchmarks.suite.embeddings import mean_states
from benchmarks.suite.ledger import Score

_STRENGTHS, _FOLDS = (1, 10, 100, 1000), 5
"""Values of C, for features of about unit length."""


def score_tfidf(cell: Cell) -> Score:
    features = make_union(
        TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+", sublinear_tf=True),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True),
    )
    labelled = features.fit_transform([row.text for row in cell.labelled])
    scored = features.transform([row.text for row in cell.scored])
    # The weights lie in the span of the labelled rows. A basis of it gives the same model from far fewer features.
    gram = (labelled @ labelled.T).toarray()
    values, vectors = np.linalg.eigh(gram)
    basis = vectors[:, values > 1e-8] / np.sqrt(values[values > 1e-8])
    return _logistic_regression(cell, gram @ basis, (scored @ labelled.T) @ basis)


def score_mean(cell: Cell, encoder: str) -> Score:
    labelled, scored = (mean_states(encoder, [row.text for row in rows]) for rows in (cell.labelled, cell.scored))
    # Centred, since some encoders put every text in a narrow cone, which no one range of C would suit.
    centre = labelled.mean(0)
    return _logistic_regression(cell, normalize(labelled - centre), normalize(scored - centre))


def score_setfit(cell: Cell, encoder: str, python: str, scratch: Path, timed: bool) -> Score:
    labelled = write_rows(scratch / "labelled.parquet", cell.labelled)
    scored = write_rows(scratch / "scored.parquet", cell.scored)
    answers = scratch / "answers.json"
    # A timed run is SetFit as it comes. Any other skips the padding, and multiplies in bf16 where that is quicker.
    arguments = encoder, labelled, scored, cell.seed, answers, "kept" if timed else "skipped"
    seconds = measure(python, "-m", "benchmarks.sides.with_setfit", *arguments).seconds
    answered = json.loads(answers.read_bytes())
    return Score.of(cell, answered["guesses"], seconds=seconds - answered["scoring_seconds"] if timed else None)


def _logistic_regression(cell: Cell, labelled: NDArray[np.floating], scored: NDArray[np.floating]) -> Score:
    labels = [row.label for row in cell.labelled]
    model = LogisticRegression(C=100, max_iter=1000)
    if (folds := min(_FOLDS, *Counter(labels).values())) > 1:
        # By the loss, since accuracy on a few rows mostly ties.
        model = GridSearchCV(model, {"C": _STRENGTHS}, scoring="neg_log_loss", cv=folds)
    return Score.of(cell, model.fit(labelled, labels).predict(scored))
