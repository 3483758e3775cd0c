"""A run's tokenizer, and the move of a language model to a new vocabulary."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from branchfit.cache import cached_entry
from branchfit.console import log
from branchfit.data.corpus import Corpus
from branchfit.files import digest
from branchfit.settings.run import TokenizerSettings
from branchfit.store.encoder import find_encoder
from branchfit.text.refittable import Refittable
from branchfit.text.sentencepiece import SentencePieceTokenizer
from branchfit.text.tokenizer import Document, Tokenizer

_DEFAULT_SIZE = 8000


def new_tokenizer(
    settings: TokenizerSettings,
    documents: Callable[[], Iterable[Document]],
    content: str,
    cache: Path,
    old: Tokenizer | None = None,
) -> Tokenizer:
    """Another run's, or one trained on the documents, of which `content` is a fingerprint."""
    if settings.path:
        return find_encoder(settings.path).tokenizer
    size = settings.vocab_size or _DEFAULT_SIZE
    if isinstance(old, Refittable):
        entry = cache / "tokenizers" / digest(content, size, old.fingerprint)[:32]
        return old.load(cached_entry(entry, lambda folder: old.refit(documents(), size).save(folder)))

    def train(folder: Path) -> None:
        log.info(f"Training a tokenizer of up to {size:,} tokens")
        texts = (field for document in documents() for field in document)
        SentencePieceTokenizer.train(texts, size, settings.sample_characters).save(folder)

    key = digest(content, size, settings.sample_characters)[:32]
    return SentencePieceTokenizer.load(cached_entry(cache / "tokenizers" / key, train))


def move_rows(rows: Tensor, old_vocabulary: list[str], new_vocabulary: list[str]) -> Tensor:
    """Match rows by their token. A new token gets the mean row."""
    old_ids = {token: index for index, token in enumerate(old_vocabulary)}
    with_mean = torch.cat([rows, rows.mean(0, keepdim=True)])
    return with_mean[[old_ids.get(token, len(rows)) for token in new_vocabulary]]


def log_frequencies(corpus: Corpus, vocab_size: int) -> Tensor:
    """A decoder's first bias. Without it, a small tied LSTM long stays at the unigram perplexity."""
    counts = np.ones(vocab_size)
    for index in range(0, len(corpus), max(1, len(corpus) // 50_000)):
        np.add.at(counts, corpus[index], 1)
    logs = torch.from_numpy(np.log(counts)).float()
    return logs - logs.mean()
