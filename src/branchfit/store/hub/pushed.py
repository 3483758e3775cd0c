"""Fetch a model that `branchfit push` uploaded. Its repository is a model's folder, with a card."""

import re
from pathlib import Path

from branchfit.console import log
from branchfit.errors import BranchFitError
from branchfit.store.hub.download import Repository, cause

MANIFEST = "encoder/encoder.json"
MODEL_FILE = re.compile(r"(encoder|heads)/[^./\\][^/\\]*")


def fetch_model(location: str) -> Path:
    """The folder of `owner/name[@revision]`. The hub is asked each time, so a branch gives its newest model."""
    repository = Repository(location, offline_fix="give a copy of the model's folder")
    if folder := pushed_model(repository):
        return folder
    if repository.failure:
        raise repository.explained(repository.failure)
    raise BranchFitError(
        f"hf:{location} was not uploaded by branchfit push, so it holds no classifier: "
        f"train one on it with branchfit fit --pretrained hf:{location}"
    )


def pushed_model(repository: Repository) -> Path | None:
    """Its folder in the client's cache, or None if the repository is not known to hold one."""
    if repository.failure and (manifest := repository.downloaded_file(MANIFEST)):
        log.warning(
            f"cannot ask the hub about hf:{repository.location} ({cause(repository.failure)}), "
            "so its last download is used"
        )
        return manifest.parents[1]
    if MANIFEST not in repository.files:
        return None
    for name in repository.files:
        if MODEL_FILE.fullmatch(name) and name != MANIFEST:
            repository.download(name, announce=name == "encoder/weights.safetensors", commit=repository.commit)
    # Last, so that a folder with a manifest is whole. By the branch's name, so that it is found again with no network.
    return repository.download(MANIFEST).parents[1]
