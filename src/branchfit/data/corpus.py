"""Tokenised documents, memory-mapped from the cache so that a corpus need not fit in memory."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from branchfit.cache import cached_entry
from branchfit.console import log
from branchfit.data.readers.rows import chunks, repeat_key
from branchfit.errors import BranchFitError
from branchfit.files import digest
from branchfit.text.tokenizer import Document, Ids, Tokenizer

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Corpus:
    tokens: Ids
    starts: Indices
    lengths: Indices
    repeat_keys: NDArray[np.uint64]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Ids:
        start = self.starts[index]
        return self.tokens[start : start + self.lengths[index]]

    def select(self, chosen: Indices | NDArray[np.bool_]) -> "Corpus":
        return Corpus(self.tokens, self.starts[chosen], self.lengths[chosen], self.repeat_keys[chosen])

    def hold_out(self, share: float) -> tuple["Corpus", "Corpus | None"]:
        """Split by a hash of the text, so that repeats stay together and every seed gets one split."""
        keys = np.unique(self.repeat_keys)
        if share == 0 or len(keys) < 2:
            return self, None
        held = self.repeat_keys < keys[np.clip(round(share * len(keys)), 1, len(keys) - 1)]
        return self.select(~held), self.select(held)


def tokenise(documents: Callable[[], Iterable[Document]], content: str, tokenizer: Tokenizer, cache: Path) -> Corpus:
    """`content` is a fingerprint of the documents, which are read only if the cache lacks them."""

    def build(folder: Path) -> None:
        log.info("Tokenising")
        with (
            (folder / "tokens").open("wb") as tokens,
            (folder / "lengths").open("wb") as lengths,
            (folder / "keys").open("wb") as keys,
        ):
            for chunk in chunks(documents(), lambda document: document):
                encoded = tokenizer.encode(chunk)
                tokens.write(np.concatenate(encoded).tobytes())
                lengths.write(np.array([len(ids) for ids in encoded], np.int64).tobytes())
                keys.write(np.array([repeat_key(document) for document in chunk], np.uint64).tobytes())
            if not tokens.tell():
                raise BranchFitError("every text is blank or excluded: check data.text and data.exclude")

    folder = cached_entry(cache / "tokens" / digest(content, tokenizer.fingerprint, tokenizer.names_emoji)[:32], build)
    lengths = np.fromfile(folder / "lengths", np.int64)
    tokens = np.asarray(np.memmap(folder / "tokens", np.int32, mode="r"))
    return Corpus(tokens, lengths.cumsum() - lengths, lengths, np.fromfile(folder / "keys", np.uint64))
