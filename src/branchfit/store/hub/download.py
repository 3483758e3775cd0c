"""Fetch a hub model's files: its descriptions first, so that an unfit model is refused before its weights are."""

import errno
import re
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from branchfit.console import log
from branchfit.errors import BranchFitError

_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\S+))?")
_DESCRIPTIONS = ["*.json", "*.txt", "*.model", "*.codes"]
# Old models come only as pickles, which transformers reads with torch's loader for plain tensors.
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_PATIENCE_SECONDS = 10


class DownloadError(BranchFitError):
    """The hub cannot be reached, or does not serve the model."""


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
    def __init__(self, location: str) -> None:
        if not (named := _NAME.fullmatch(location)):
            raise BranchFitError(
                f"hf:{location} is neither a model's name nor a folder: write hf:owner/name[@revision]"
            )
        import huggingface_hub

        self._hub: Any = huggingface_hub
        self._location, self._repository, self._revision = location, named[1], named[2]
        self._failure: Exception | None = None
        self._sizes: dict[str, int | None] = {}
        try:
            # The download itself would wait for minutes on a network that swallows packets.
            info = self._hub.HfApi().model_info(
                self._repository, revision=self._revision, timeout=_PATIENCE_SECONDS, files_metadata=True
            )
            self._sizes = {file.rfilename: file.size for file in info.siblings or () if "/" not in file.rfilename}
        except Exception as error:
            self._failure = error
        self._fetch(_DESCRIPTIONS)
        self.name = f"{self._repository}@{self.folder.name[:7]}"

    def _fetch(self, patterns: list[str]) -> None:
        """File by file, since some mirrors do not serve the listing that a whole snapshot is downloaded from."""
        try:
            for name in (name for name in self._sizes if any(fnmatch(name, pattern) for pattern in patterns)):
                self.folder = Path(self._download(name)).parent
            if self._failure:
                found = self._hub.snapshot_download(
                    self._repository,
                    revision=self._revision,
                    allow_patterns=patterns,
                    ignore_patterns=["*/*"],
                    local_files_only=True,
                )
                self.folder = Path(found)
        # The client's errors come from several libraries, which change from release to release.
        except Exception as error:
            raise self._explained(self._failure or error) from None
        if not hasattr(self, "folder"):
            raise BranchFitError(
                f"hf:{self._location} has no config.json, so it is no transformers model: choose another"
            )

    def _download(self, name: str) -> str:
        """The client shows the progress."""
        place = {"repo_id": self._repository, "filename": name, "revision": self._revision}
        if any(fnmatch(name, pattern) for pattern in _WEIGHTS) and not self._hub.try_to_load_from_cache(**place):
            size = self._sizes[name] or self._hub.get_hf_file_metadata(self._hub.hf_hub_url(**place)).size
            log.info(f"Downloading the weights of {self._repository}, once{f': {decimal(size)}' if size else ''}")
        return str(self._hub.hf_hub_download(**place))

    def _explained(self, error: Exception) -> DownloadError:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, self._hub.errors.HFValidationError):
            return DownloadError(
                f"the hub does not serve hf:{self._location}: check the name and revision, or run `hf auth login` "
                "if the model is private or gated"
            )
        if getattr(error, "errno", None) in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
            return DownloadError(
                f"cannot keep the download of hf:{self._location} ({error}): "
                "set the variable HF_HOME to a folder that you can write to"
            )
        cause = f"HTTP {status}" if status else getattr(error, "strerror", None) or type(error).__name__
        return DownloadError(
            f"cannot download hf:{self._location} ({cause}): check the network and the disk, or run "
            "`branchfit prepare` with the same cache= on a machine that reaches the hub"
        )
