"""Token states of a frozen encoder, on disk, by document.

States are stored exactly as the encoder gives them, so a cached run equals an uncached one. They are
read rather than mapped: the system keeps in memory what fits, and the process stays small. A shard
appears whole and never changes, so runs and ranks add to one cache without a lock. It is named after its
checksum, which is checked before its first use.
"""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from branchfit.cache import note_use
from branchfit.errors import BranchFitError
from branchfit.files import atomic, file_digest
from branchfit.text.tokenizer import Ids

# A shard is its documents' states, then a row of this for each, then their count in 8 bytes.
_ENTRY = np.dtype([("key", "V16"), ("tokens", "<i8")])


class _Place(NamedTuple):
    shard: Path
    offset: int
    tokens: int


def document_key(ids: Ids) -> bytes:
    return hashlib.blake2b(ids.tobytes(), digest_size=16).digest()


class StateCache:
    def __init__(self, folder: Path, width: int, dtype: torch.dtype) -> None:
        self._folder, self._width, self._dtype = folder, width, dtype
        self.token_bytes = width * dtype.itemsize
        self._places: dict[bytes, _Place] = {}
        self._indexed: set[Path] = set()
        self._whole: set[Path] = set()

    def lacking(self, keys: Iterable[bytes]) -> set[bytes]:
        """Those that no whole shard holds. The others can now be read."""
        wanted, damaged = set(keys), set[Path]()
        while True:
            self._index(damaged)
            unchecked = {self._places[key].shard for key in wanted & self._places.keys()} - self._whole
            self._whole |= set(filter(_is_whole, unchecked))
            if unchecked <= self._whole:
                return wanted - self._places.keys()
            # Another shard may hold the same texts.
            damaged |= unchecked - self._whole
            self._places, self._indexed = {}, set()

    def _index(self, damaged: set[Path]) -> None:
        """Take in the shards that have appeared. Another run may trim one away meanwhile."""
        for shard in sorted(set(self._folder.glob("*.states")) - self._indexed - damaged):
            offset = 0
            with suppress(FileNotFoundError):
                for key, tokens in self._entries(shard):
                    self._places.setdefault(key, _Place(shard, offset, tokens))
                    offset += tokens * self.token_bytes
                    self._indexed.add(shard)

    def _entries(self, shard: Path) -> list[tuple[bytes, int]]:
        size = shard.stat().st_size
        if size < 8:
            return []
        count = int(np.fromfile(shard, "<i8", 1, offset=size - 8)[0])
        start = size - 8 - count * _ENTRY.itemsize
        if count <= 0 or start < 0:
            return []
        entries = np.fromfile(shard, _ENTRY, count, offset=start)
        return list(entries.tolist()) if int(entries["tokens"].sum()) * self.token_bytes == start else []

    def add(self, states: dict[bytes, Tensor]) -> None:
        """Write one shard of states, each [tokens, width]."""
        entries = np.array([(key, len(tensor)) for key, tensor in states.items()], _ENTRY).tobytes()
        blocks = [own.to("cpu", self._dtype).contiguous().view(torch.uint8).numpy().data for own in states.values()]
        blocks.append(memoryview(entries + len(states).to_bytes(8, "little")))
        checksum = hashlib.sha256()
        for block in blocks:
            checksum.update(block)
        with atomic(self._folder / f"{checksum.hexdigest()[:32]}.states") as scratch, scratch.open("wb") as file:
            file.writelines(blocks)

    def read(self, keys: Sequence[bytes], packed: bool = False) -> Tensor:
        """Padded states [batch, tokens, width], or if `packed`, laid end to end [tokens, width]."""
        places = [self._places[key] for key in keys]
        longest = max(place.tokens for place in places)
        shape = [sum(place.tokens for place in places)] if packed else [len(places), longest]
        states = torch.empty(*shape, self._width, dtype=self._dtype)
        room = states.view(torch.uint8).view(-1, self.token_bytes).numpy()
        # Opening a file takes longer than reading a short text's states.
        for shard, in_shard in groupby(places, lambda place: place.shard):
            with shard.open("rb") as file:
                for _, offset, tokens in in_shard:
                    file.seek(offset)
                    if file.readinto(room[:tokens].data) != tokens * self.token_bytes:
                        raise BranchFitError(f"{shard} was cut short during the run: run the command again to resume")
                    end = tokens if packed else longest
                    room[tokens:end] = 0
                    room = room[end:]
        return states


def _is_whole(shard: Path) -> bool:
    with suppress(FileNotFoundError):
        if file_digest(shard)[:32] == shard.stem:
            note_use(shard)
            return True
    return False
