"""Upload a model's folder to the hub, as one commit."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from branchfit.errors import BranchFitError
from branchfit.store.hub.download import Repository, cause, http_status
from branchfit.store.hub.pushed import MANIFEST, MODEL_FILE

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# What a repository that was made on the hub's site may start with.
_STARTING_FILES = {".gitattributes", "README.md", "LICENSE"}


class Uploaded(NamedTuple):
    commit: str
    private: bool
    replaced: bool
    """Whether the repository held a model before."""


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name) or "--" in name or ".." in name:
        raise BranchFitError(f"{name!r} is not the name of a repository: write owner/name, with no revision")


def upload(folder: Path, name: str, public: bool) -> Uploaded:
    """A new repository is private unless `public`. One that exists keeps its visibility."""
    import huggingface_hub

    hub: Any = huggingface_hub
    api = hub.HfApi()
    with _explaining(name):
        # Only this call gives up on a network that swallows packets.
        if (failure := Repository(name).failure) and http_status(failure) not in (401, 404):
            raise failure
        api.create_repo(name, private=not public, exist_ok=True)
        info = api.model_info(name)
    present = {file.rfilename for file in info.siblings or ()}
    if not (info.private or public):
        raise BranchFitError(f"{name} exists and is public: add --public to publish there, or choose another name")
    if MANIFEST not in present and present - _STARTING_FILES:
        raise BranchFitError(f"{name} exists and holds something other than a BranchFiT model: choose another name")
    files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    # A head that stayed behind would be loaded with the new ones, and might not fit their encoder.
    stale = sorted(own for own in present - files.keys() if MODEL_FILE.fullmatch(own))
    changes = [*(hub.CommitOperationAdd(*item) for item in files.items()), *map(hub.CommitOperationDelete, stale)]
    with _explaining(name):
        done = api.create_commit(name, changes, commit_message="Upload a BranchFiT model", parent_commit=info.sha)
    return Uploaded(done.oid, bool(info.private), MANIFEST in present)


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    # The client's errors come from several libraries, and it wraps those of a file's upload.
    except Exception as error:
        first = error if http_status(error) else error.__cause__ or error
        if http_status(first) in (401, 403):
            raise BranchFitError(
                f"the hub does not let you write to {name}: check the owner, and run `hf auth login` "
                "with a token that may write"
            ) from None
        said = " ".join(str(getattr(first, "server_message", None) or "").split())[:200]
        raise BranchFitError(
            f"cannot upload to {name} ({cause(first)}{said and ', '}{said}): check the network, and push again"
        ) from None
