"""Fetch a checkpoint's files: its descriptions first, so that an unfit model is refused before its weights are."""

from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from branchfit.errors import BranchFitError
from branchfit.store.hub.download import DownloadError, Repository

POOLING_FILE = "1_Pooling/config.json"
_DESCRIPTIONS = ["*.json", "*.txt", "*.model", "*.codes"]
# Old models come only as pickles, which transformers reads with torch's loader for plain tensors.
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


class Checkpoint:
    """A folder in the layout of transformers."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder

    def fetch_weights(self) -> None:
        for pattern in _WEIGHTS:
            self._fetch([pattern])
            if any(self.folder.glob(pattern)):
                return
        raise BranchFitError(f"hf:{self.name} has no PyTorch or safetensors weights: choose another model")

    def _fetch(self, patterns: list[str]) -> None:
        pass


class HubCheckpoint(Checkpoint):
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._fetch(_DESCRIPTIONS)
        if not hasattr(self, "folder"):
            raise BranchFitError(
                f"hf:{repository.location} has no config.json, so it is no transformers model: choose another"
            )
        self.name = f"{repository.name}@{self.folder.name[:7]}"
        if POOLING_FILE in repository.files:
            # It only decides a warning, so a mirror that lacks it is still enough.
            with suppress(DownloadError):
                repository.download(POOLING_FILE)

    def _fetch(self, patterns: list[str]) -> None:
        repository = self._repository
        if repository.failure:
            self.folder = repository.downloaded(patterns)
        for name in repository.files:
            if "/" not in name and any(fnmatch(name, pattern) for pattern in patterns):
                announce = any(fnmatch(name, pattern) for pattern in _WEIGHTS)
                self.folder = repository.download(name, announce).parent
