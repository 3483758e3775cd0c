"""A corpus's main topics, by latent semantic analysis of its tokens (Deerwester et al., 1990)."""

import numpy as np
import torch
from torch import Tensor

from branchfit.data.corpus import Corpus

_TOPICS = 16
_MOST_DOCUMENTS, _MOST_TOKENS = 40_000, 2000


def token_topics(corpus: Corpus, vocab_size: int) -> Tensor:
    """[vocabulary, topics], such that their mean over a document's distinct tokens has mean 0 and variance 1."""
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.preprocessing import normalize
    from sklearn.utils.extmath import randomized_svd

    step = -(-len(corpus) // _MOST_DOCUMENTS)
    documents = (np.unique(corpus[index][:_MOST_TOKENS]).tolist() for index in range(0, len(corpus), step))
    vectorizer = CountVectorizer(analyzer=list, lowercase=False, vocabulary=range(vocab_size), dtype=np.float32)
    held = vectorizer.fit_transform(documents)
    rarity = np.log((held.shape[0] + 2) / (np.asarray(held.sum(0)) + 1))
    weighted = normalize(held.multiply(rarity))
    # The first component is what all documents share.
    components = randomized_svd(weighted, _TOPICS + 1, n_iter=4, random_state=0)[2][1:]
    topics = np.zeros((vocab_size, _TOPICS), np.float32)
    topics[:, : len(components)] = (components * rarity).T
    means = held @ topics / np.asarray(held.sum(1))
    return torch.from_numpy((topics - means.mean(0)) / means.std(0).clip(min=1e-6)).float()
