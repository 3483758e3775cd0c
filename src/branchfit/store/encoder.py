"""An encoder's folder. Weights, tokenizer and settings travel together, tied by their hashes."""

import copy
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast
from weakref import WeakValueDictionary

import safetensors.torch
from pydantic import PositiveInt, ValidationError
from torch import Tensor

from branchfit.console import log
from branchfit.errors import BranchFitError
from branchfit.files import digest, file_digest, write_json
from branchfit.nn.encoders import EncoderSpec, build_encoder
from branchfit.nn.encoders.base import Encoder
from branchfit.spec import Spec, first_problem
from branchfit.store.head import head_files, learned_emoji_names
from branchfit.store.hub.pushed import fetch_model
from branchfit.store.tensors import (
    DamagedFileError,
    halve_matrices,
    load_weights,
    opened,
    read_tensors,
    with_format,
    without_format,
    write_tensors,
)
from branchfit.text import TOKENIZERS
from branchfit.text.tokenizer import Tokenizer

HUB, AUTO = "hf:", "auto"
"""In `pretrained`: what opens the name of a hub model, and what stands for the one that suits the text."""
MANIFEST, _WEIGHTS, _DECODER = "encoder.json", "weights.safetensors", "decoder.safetensors"
# An encoder's fingerprint covers the bytes of its weights. With another number in them, a model that is fetched or
# imported again would no longer fit the heads that were trained on it. The manifest holds their checksums.
_FORMAT = 1


class Manifest(Spec):
    name: str
    encoder: EncoderSpec
    vocab_size: PositiveInt
    tokenizer: str
    pieces_per_letter: float | None
    """On the text that the tokenizer was trained on, to tell whether another text suits it."""
    files: dict[str, str]
    pooling: str | None = None
    """Release 0.2 noted here an embedding model's pooling, and took the mean. It is outside the fingerprint."""
    trained: bool = False
    """Whether a run trained it, so that it reveals that run's text. It is outside the fingerprint too."""


@dataclass(frozen=True)
class _FilesInMemory:
    """Stands in for an encoder's folder, as far as a tokenizer reads one."""

    contents: dict[str, bytes]
    name: str = ""

    def __truediv__(self, name: str) -> "_FilesInMemory":
        return _FilesInMemory(self.contents, name)

    def read_bytes(self) -> bytes:
        return self.contents[self.name]


# By manifest, so that all the models of a search hold one copy of their encoder.
_IN_MEMORY: WeakValueDictionary[bytes, _FilesInMemory] = WeakValueDictionary()


class MissingEncoderError(BranchFitError):
    def __init__(self, folder: Path) -> None:
        super().__init__(f"{folder} was removed or replaced since it was opened: put it back, or load the model again")


class SavedEncoder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: _FilesInMemory | None = None
        path = folder / MANIFEST
        self._manifest_bytes = path.read_bytes()
        try:
            description = without_format(json.loads(self._manifest_bytes), path)
            self.manifest = Manifest.model_validate(description)
        except (json.JSONDecodeError, UnicodeError):
            raise DamagedFileError(path) from None
        except ValidationError as error:
            raise DamagedFileError(path, f"is not valid ({first_problem(error)})") from None
        if self.manifest.tokenizer not in TOKENIZERS or _WEIGHTS not in self.manifest.files:
            raise DamagedFileError(path, "names an unknown tokenizer or no weights")
        self._check_files()
        # From the description as written, so that a later release's new defaults leave it unchanged.
        files = {name: value for name, value in self.manifest.files.items() if name != _DECODER}
        sizes = {key: value for key, value in description["encoder"].items() if key != "unit_length"}
        self.fingerprint = digest(sizes, files)[:32]

    def _check_files(self) -> None:
        present = {path.name for path in self.folder.iterdir()}
        for name, expected in self.manifest.files.items():
            path = self.folder / name
            if name not in present:
                raise DamagedFileError(path, "is missing")
            if file_digest(path) != expected:
                what = "weights" if name.endswith(".safetensors") else "tokenizer"
                raise DamagedFileError(path, f"is truncated, or is not the {what} that this encoder was saved with")

    def in_memory(self) -> Self:
        """A copy that holds its files, so that it outlives its folder. The cache can be trimmed at any time."""
        if self._files is not None:
            return self
        files = _IN_MEMORY.get(self._manifest_bytes)
        if files is None:
            files = _FilesInMemory({name: self._read(name) for name in self.manifest.files})
        held = copy.copy(self)
        held._files = _IN_MEMORY.setdefault(self._manifest_bytes, files)
        held.names_emoji = self.names_emoji
        return held

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the files. The tokenizer is read from them again, since its library's pickle loses options."""
        state = vars(self.in_memory()).copy()
        state.pop("tokenizer", None)
        # As text, since a Windows path cannot be made elsewhere.
        return state | {"folder": str(self.folder)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, folder=Path(state["folder"]))
        self._files = _IN_MEMORY.setdefault(self._manifest_bytes, state["_files"])

    def _read(self, name: str) -> bytes:
        if self._files is not None:
            return self._files.contents[name]
        try:
            content = (self.folder / name).read_bytes()
        except FileNotFoundError:
            raise MissingEncoderError(self.folder) from None
        if hashlib.sha256(content).hexdigest() != self.manifest.files[name]:
            raise MissingEncoderError(self.folder)
        return content

    def check_unchanged(self) -> None:
        """Before weights are read long after the folder was opened."""
        if self._files is not None:
            return
        if not self.folder.is_dir() or SavedEncoder(self.folder).fingerprint != self.fingerprint:
            raise MissingEncoderError(self.folder)

    @cached_property
    def names_emoji(self) -> bool:
        """Not if its model has a head that learned without, whose predictions that would change."""
        return all(map(learned_emoji_names, head_files(self.folder.parent).values()))

    def with_emoji_names(self, names_emoji: bool) -> Self:
        """For other heads than those in its folder."""
        if names_emoji == self.names_emoji:
            return self
        other = copy.copy(self)
        other.names_emoji = names_emoji
        vars(other).pop("tokenizer", None)
        return other

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = TOKENIZERS[self.manifest.tokenizer].load(cast(Path, self._files or self.folder))
        return tokenizer.with_emoji_names() if self.names_emoji else tokenizer

    def load(self) -> Encoder:
        encoder = build_encoder(self.manifest.encoder, self.manifest.vocab_size)
        load_weights(encoder, self._tensors(_WEIGHTS), self.folder / _WEIGHTS)
        return encoder.eval()

    def _tensors(self, name: str) -> dict[str, Tensor]:
        if self._files is None:
            return read_tensors(self.folder / name)[0]
        return safetensors.torch.load(self._read(name))

    def weights(self, names: Sequence[str] | None = None) -> dict[str, Tensor]:
        """Those named, or all."""
        if self._files is not None:
            tensors = self._tensors(_WEIGHTS)
            return {name: tensors[name] for name in names or tensors}
        with opened(self.folder / _WEIGHTS) as file:
            return {name: file.get_tensor(name) for name in names or file.keys()}

    @property
    def has_decoder(self) -> bool:
        return _DECODER in self.manifest.files

    def load_decoder(self) -> dict[str, Tensor] | None:
        """What a language model has beyond its encoder. A classifier's trained encoder has none."""
        return self._tensors(_DECODER) if self.has_decoder else None

    def copy_to(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / MANIFEST).write_bytes(self._manifest_bytes)
        for name in self.manifest.files:
            (folder / name).write_bytes(self._read(name))


def save_encoder(
    folder: Path,
    encoder: Encoder,
    tokenizer: Tokenizer,
    name: str,
    pieces_per_letter: float | None,
    decoder: Mapping[str, Tensor] | None = None,
    half: bool = False,
    trained: bool = False,
) -> SavedEncoder:
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(folder)
    write_tensors(
        folder / _WEIGHTS, halve_matrices(encoder.state_dict()) if half else encoder.state_dict(), {}, _FORMAT
    )
    if decoder is not None:
        write_tensors(folder / _DECODER, decoder, {}, _FORMAT)
    manifest = {
        "name": name,
        "encoder": encoder.spec.model_dump(mode="json"),
        "vocab_size": len(tokenizer.vocabulary),
        "tokenizer": tokenizer.kind,
        "pieces_per_letter": pieces_per_letter,
        "files": {path.name: file_digest(path) for path in sorted(folder.iterdir())},
        **({"trained": True} if trained else {}),
    }
    write_json(folder / MANIFEST, with_format(manifest))
    return SavedEncoder(folder)


def find_encoder(location: str | Path) -> SavedEncoder:
    """The encoder of a run folder, of its `model/`, or of that one's `encoder/`, or of a pushed model."""
    path = Path(location).expanduser()
    if str(location).startswith(HUB) and not path.is_dir():
        path = fetch_model(str(location).removeprefix(HUB))
    if (path / "run.json").is_file() and (path / "model").is_dir() and not (path / "metrics.json").is_file():
        log.warning(f"the run in {path} is unfinished, so its model may be the one that it is to replace")
    for folder in (path / "model" / "encoder", path / "encoder", path):
        if (folder / MANIFEST).is_file():
            return SavedEncoder(folder)
    if (path / "model" / "heads").is_dir() or (path / "heads").is_dir():
        raise BranchFitError(f"{path} holds heads but no encoder: copy them into the heads/ of their encoder's model")
    if (path / "config.yaml").is_file():
        raise BranchFitError(f"the run in {path} is unfinished: run its command again to resume it")
    raise BranchFitError(f"no model is at {str(location)!r}: give a run folder, or the model/ inside it")
