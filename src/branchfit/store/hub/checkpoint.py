"""Fetch a checkpoint's files: its descriptions first, so that an unfit model is refused before its weights are."""

import json
import re
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from branchfit.errors import BranchFitError
from branchfit.store.hub.download import DownloadError, Repository

CONFIG_FILE = "config.json"
MODULES_FILE = "modules.json"
TRANSFORMER_FILE = "sentence_bert_config.json"
POOLING_FILE = "1_Pooling/config.json"
DENSE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_MODULE_FOLDER = re.compile(r"(\w[\w.-]*)?")
_LIBRARY = "sentence_transformers."
_DESCRIPTIONS = ["*.json", "*.txt", "*.model", "*.codes"]
# Old models come only as pickles, which transformers reads with torch's loader for plain tensors.
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
# Where a model card names its model: in the index of its results, or as its title.
_NAME_IN_CARD = re.compile(r"^(?:- name:|#) ([\w./-]+)\s*$", re.MULTILINE)
# The hub client's own folder for a download.
_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/[^/]+$")


class Module(NamedTuple):
    """Of a sentence-transformers model."""

    kind: str
    """The name of the library's class, or the whole path of any other."""
    path: str

    @property
    def config(self) -> str:
        return f"{self.path}/{CONFIG_FILE}"

    @property
    def weights(self) -> list[str]:
        """The files, of which one is enough."""
        return [f"{self.path}/{name}" for name in DENSE_WEIGHTS] if self.kind == "Dense" else []


class Checkpoint:
    """A folder in the layout of transformers."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.folder / name
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}

    def modules(self) -> list[Module]:
        if not (self.folder / MODULES_FILE).is_file():
            return [Module("Pooling", "1_Pooling")] if (self.folder / POOLING_FILE).is_file() else []
        try:
            entries = [
                (str(entry["type"]), str(entry["path"]))
                for entry in json.loads((self.folder / MODULES_FILE).read_bytes())
            ]
        except (ValueError, TypeError, KeyError):
            raise BranchFitError(f"{self.folder / MODULES_FILE} is no list of modules: mend or remove it") from None
        for _, path in entries:
            if not _MODULE_FOLDER.fullmatch(path):
                raise BranchFitError(f"its {MODULES_FILE} names the folder {path[:60]!r}: choose another model")
        return [Module(kind.rpartition(".")[2] if kind.startswith(_LIBRARY) else kind, path) for kind, path in entries]

    def module_files(self) -> list[str]:
        """Those that they may have in folders of their own."""
        return [name for module in self.modules() if module.path for name in (module.config, *module.weights)]

    def has_whole_modules(self) -> bool:
        needed = [[module.config] for module in self.modules() if module.kind in ("Pooling", "Dense")]
        needed += [module.weights for module in self.modules() if module.weights]
        return all(any((self.folder / name).is_file() for name in names) for names in needed)

    def known_names(self) -> list[str]:
        """The model's names, as far as its folder tells. A user may have given the folder itself any name."""
        card = self.folder / "README.md"
        return [
            self.name,
            *_SNAPSHOT.findall(self.folder.resolve().as_posix()),
            *_NAME_IN_CARD.findall(card.read_text("utf-8", "replace") if card.is_file() else "")[:1],
            str(self.read_json(CONFIG_FILE).get("_name_or_path", "")),
        ]

    def fetch_weights(self) -> None:
        for module in self.modules():
            for name in module.weights:
                self._fetch([name])
                if (self.folder / name).is_file():
                    break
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
        if repository.failure:
            folder = _earlier_download(repository, repository.failure)
        elif CONFIG_FILE in repository.files:
            folder = repository.download(CONFIG_FILE).parent
        else:
            raise BranchFitError(
                f"hf:{repository.location} has no config.json, so it is no transformers model: choose another"
            )
        super().__init__(f"{repository.name}@{folder.name[:7]}", folder)
        self._fetch([*_DESCRIPTIONS, POOLING_FILE])
        self._fetch([module.config for module in self.modules() if module.config != POOLING_FILE])
        if repository.files and MODULES_FILE not in repository.files:
            # The client notes that it is absent, by which this download is later known to be whole.
            with suppress(DownloadError):
                repository.download(MODULES_FILE)

    def known_names(self) -> list[str]:
        return [self.name]

    def _fetch(self, patterns: list[str]) -> None:
        for name in self._repository.files:
            if any(name.count("/") == pattern.count("/") and fnmatch(name, pattern) for pattern in patterns):
                self._repository.download(name, announce=any(fnmatch(name, pattern) for pattern in _WEIGHTS))


def _earlier_download(repository: Repository, failure: Exception) -> Path:
    """Its folder, if it is known to be whole. transformers fetches none of the files that give a window or a prompt."""
    config = repository.downloaded_file(CONFIG_FILE)
    if config is None or not any(path for pattern in _WEIGHTS for path in config.parent.glob(pattern)):
        raise repository.explained(failure)
    folder = config.parent
    if (folder / MODULES_FILE).is_file():
        is_whole = (folder / TRANSFORMER_FILE).is_file() and Checkpoint(repository.name, folder).has_whole_modules()
    else:
        # Only a download of the whole repository brings Git's own file.
        is_whole = repository.is_known_to_lack(MODULES_FILE) or (folder / ".gitattributes").is_file()
    if not is_whole:
        other_fix = f". An earlier download may lack files: to use it as it is, give hf:{folder}"
        raise repository.explained(failure, other_fix)
    return folder
