"""A repository on the hub: the list of its files, and downloads into the client's cache."""

import errno
import re
import time
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from branchfit.console import log
from branchfit.errors import BranchFitError

_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\S+))?")
_PATIENCE_SECONDS = 10
# Before each further try at a hub that is busy. Its own Retry-After may lengthen one, up to the longest.
_WAITS_SECONDS = (1, 2, 4)
_LONGEST_WAIT_SECONDS = 30
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
# By name, since the client's HTTP library changes from release to release.
_DROPPED_CONNECTION_ERRORS = ("ReadError", "RemoteProtocolError")
_URL_CREDENTIALS = re.compile(r"(?<=//)[^/\s]*@")
_PREPARE = "run `branchfit prepare` with the same cache= on a machine that reaches the hub"


class DownloadError(BranchFitError):
    """The hub cannot be reached, or does not serve the model."""


class Repository:
    def __init__(self, location: str, offline_fix: str = _PREPARE) -> None:
        if not (named := _NAME.fullmatch(location)):
            raise BranchFitError(
                f"hf:{location} is neither a model's name nor a folder: write hf:owner/name[@revision]"
            )
        import huggingface_hub

        self._hub: Any = huggingface_hub
        self.location, self.name, self._revision = location, named[1], named[2]
        self._offline_fix = offline_fix
        self.failure: Exception | None = None
        """Why the hub gave no list. Only earlier downloads can then be had."""
        self.files: dict[str, int | None] = {}
        """With their sizes."""
        self.commit: str | None = None
        try:
            info = self._ask()
            self.files, self.commit = {file.rfilename: file.size for file in info.siblings or ()}, info.sha
        except Exception as error:
            self.failure = error

    def _ask(self) -> Any:
        # The download itself would wait for minutes on a network that swallows packets.
        options = {"revision": self._revision, "timeout": _PATIENCE_SECONDS, "files_metadata": True}
        for wait in _WAITS_SECONDS:
            try:
                return self._hub.HfApi().model_info(self.name, **options)
            except Exception as error:
                if http_status(error) not in _BUSY_STATUSES and type(error).__name__ not in _DROPPED_CONNECTION_ERRORS:
                    raise
                seconds = min(max(wait, _retry_after(error)), _LONGEST_WAIT_SECONDS)
                log.info(f"The hub is busy ({cause(error)}), and is asked again in {seconds} s")
                time.sleep(seconds)
        return self._hub.HfApi().model_info(self.name, **options)

    def download(self, name: str, announce: bool = False, commit: str | None = None) -> Path:
        """File by file, since some mirrors do not serve the listing that a whole snapshot is downloaded from."""
        place = {"repo_id": self.name, "filename": name, "revision": commit or self._revision}
        try:
            if announce and not self._hub.try_to_load_from_cache(**place):
                size = self.files[name] or self._hub.get_hf_file_metadata(self._hub.hf_hub_url(**place)).size
                log.info(f"Downloading the weights of {self.name}, once{f': {decimal(size)}' if size else ''}")
            # The client shows the progress.
            return Path(self._hub.hf_hub_download(**place))
        # The client's errors come from several libraries, which change from release to release.
        except Exception as error:
            raise self.explained(error) from None

    def downloaded_file(self, name: str) -> Path | None:
        cached = self._cached(name)
        return Path(cached) if isinstance(cached, str) else None

    def is_known_to_lack(self, name: str) -> bool:
        """Whether the client has noted, at an earlier download, that the repository has no such file."""
        return self._cached(name) is self._hub._CACHED_NO_EXIST

    def _cached(self, name: str) -> object:
        try:
            return self._hub.try_to_load_from_cache(self.name, name, revision=self._revision)
        except (ValueError, OSError) as error:
            raise self.explained(error) from None

    def explained(self, error: Exception, other_fix: str = "") -> DownloadError:
        if http_status(error) in (401, 403, 404) or isinstance(error, self._hub.errors.HFValidationError):
            return DownloadError(
                f"the hub does not serve hf:{self.location}: check the name and revision, or run `hf auth login` "
                "if the model is private or gated"
            )
        if getattr(error, "errno", None) in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
            return DownloadError(
                f"cannot keep the download of hf:{self.location} ({error}): "
                "set the variable HF_HOME to a folder that you can write to"
            )
        return DownloadError(
            f"cannot download hf:{self.location} ({cause(error)}): "
            f"check the network, any proxy and the disk, or {self._offline_fix}{other_fix}"
        )


def http_status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def cause(error: BaseException) -> str:
    if status := http_status(error):
        return f"HTTP {status}"
    # A proxy's address may hold a password.
    message = _URL_CREDENTIALS.sub("", " ".join(str(error).split()))[:300]
    return getattr(error, "strerror", None) or f"{type(error).__name__}: {message}".removesuffix(": ")


def _retry_after(error: Any) -> int:
    asked = error.response.headers.get("Retry-After", "") if http_status(error) else ""
    return int(asked) if asked.isdecimal() else 0
