"""The TF-IDF baseline: logistic regression on n-grams, tuned by cross-validation on the training rows."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import KFold
from threadpoolctl import threadpool_limits
from torch import Tensor

from branchfit.text.tokenizer import Document

_TUNING_ROWS = 3000
_MOST_CHARACTERS_FOR_BOTH = 1_000_000
_MOST_WEIGHTS = 2_000_000
_WORDS = {"ngram_range": (1, 2), "token_pattern": r"\w+|[^\w\s]"}
_CHARACTERS = {"ngram_range": (1, 5), "analyzer": "char_wb"}


def tfidf_logits(
    train: Sequence[Document], targets: Tensor, scored: Mapping[str, Sequence[Document]]
) -> dict[str, Tensor]:
    """Empty where the training texts are all blank."""
    texts, labels = _joined(train), targets.numpy()
    if not any(map(str.strip, texts)):
        return {}
    # These small sparse problems run slower on several threads.
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        candidates = []
        for options in _feature_options(texts):
            most = min(200_000, _MOST_WEIGHTS // (int(labels.max()) + 1))
            vectorizer = TfidfVectorizer(sublinear_tf=True, max_features=most, dtype=np.float32, **options)
            features = vectorizer.fit_transform(texts)
            candidates += [(_cross_validate(features, labels, c), c, vectorizer, features) for c in (10, 1, 100)]
        _, strength, vectorizer, features = max(candidates, key=lambda candidate: candidate[0])
        model = _model(strength).fit(features, labels)
        return {
            name: torch.from_numpy(model.predict_log_proba(vectorizer.transform(_joined(documents)))).float()
            for name, documents in scored.items()
        }


def _joined(documents: Sequence[Document]) -> list[str]:
    return ["\n".join(document) for document in documents]


def _feature_options(texts: list[str]) -> list[dict[str, Any]]:
    """Character n-grams are slow on much text, but a script without spaces has no words to count."""
    characters = sum(map(len, texts))
    if characters <= _MOST_CHARACTERS_FOR_BOTH:
        return [_WORDS, _CHARACTERS]
    return [_WORDS if characters < 15 * sum(text.count(" ") for text in texts) else _CHARACTERS]


def _model(strength: float) -> LogisticRegression:
    return LogisticRegression(C=strength, class_weight="balanced", max_iter=100)


def _cross_validate(features: Any, labels: Any, strength: float) -> float:
    chosen = np.random.default_rng(0).permutation(len(labels))[:_TUNING_ROWS]
    features, labels = features[chosen], labels[chosen]
    decided = np.full(len(labels), labels[0])
    for fitted, held in KFold(min(3, len(labels))).split(labels):
        if len(set(labels[fitted])) > 1:
            decided[held] = _model(strength).fit(features[fitted], labels[fitted]).predict(features[held])
    return float(f1_score(labels, decided, average="macro"))
