"""Fetch a hub model's files: its descriptions first, so that an unfit model is refused before its weights are."""

import re
from pathlib import Path

from branchfit.errors import BranchFitError
from branchfit.extras import require

_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\S+))?")
_DESCRIPTIONS = ["*.json", "*.txt", "*.model", "*.codes"]
# Old models come only as pickles, which transformers reads with torch's loader for plain tensors.
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_PATIENCE_SECONDS = 10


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
        self._hub = require("huggingface_hub", "hub")
        self._location, self._repository, self._revision = location, named[1], named[2]
        self._failure: Exception | None = None
        try:
            # The download itself would wait for minutes on a network that swallows packets.
            self._hub.HfApi().model_info(self._repository, revision=self._revision, timeout=_PATIENCE_SECONDS)
        except Exception as error:
            self._failure = error
        self._fetch(_DESCRIPTIONS)
        self.name = f"{self._repository}@{self.folder.name[:7]}"

    def _fetch(self, patterns: list[str]) -> None:
        try:
            folder = self._hub.snapshot_download(
                self._repository,
                revision=self._revision,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],
                local_files_only=self._failure is not None,
            )
        # The client's errors come from several libraries, which change from release to release.
        except Exception as error:
            raise self._explained(self._failure or error) from None
        self.folder = Path(folder)

    def _explained(self, error: Exception) -> BranchFitError:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, self._hub.errors.HFValidationError):
            return BranchFitError(
                f"the hub does not serve hf:{self._location}: check the name and revision, or run `hf auth login` "
                "if the model is private or gated"
            )
        cause = f"HTTP {status}" if status else getattr(error, "strerror", None) or type(error).__name__
        return BranchFitError(
            f"cannot download hf:{self._location} ({cause}): check the network and the disk, or run "
            "`branchfit prepare` with the same cache= on a machine that reaches the hub"
        )
