"""Where a fastai model's files are. No layout is fixed, so a file is taken only if it alone fits."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from branchfit.errors import BranchFitError

Direction = Literal["forward", "backward"]

_DIRECTION_WORDS: dict[Direction, set[str]] = {
    "forward": {"fwd", "forward", "forwards"},
    "backward": {"bwd", "backward", "backwards"},
}


def direction_by_name(path: Path) -> Direction | None:
    """The weights do not record it, but the name of a backward model's file or folder nearly always does."""
    folder = path.parent.resolve()
    # fastai saves into a folder of this name, which says nothing.
    for part in (path, folder.parent if folder.name == "models" else folder):
        named = [direction for direction, words in _DIRECTION_WORDS.items() if words & _words(part)]
        if len(named) == 1:
            return named[0]
    return None


def find_weights(source: Path, direction: Direction | None) -> Path:
    if source.is_file():
        return source
    found = _only(
        _matches(source, "*.pth", "*/*.pth", "*/models/*.pth"),
        "give one as SOURCE",
        lambda path: _is_backward(path) == (direction == "backward"),
        # The language model holds the same encoder, and its decoder too.
        lambda path: not _words(path) & {"enc", "encoder"},
    )
    if found is None:
        raise BranchFitError(f"no .pth file is at {str(source)!r}: give fastai's weights, or the folder that has them")
    if direction and direction_by_name(found) not in (direction, None):
        raise BranchFitError(f"no {direction} model is in {source}: if {found} is one, give it as SOURCE")
    return found


def find_vocabulary(weights: Path) -> Path | None:
    return _only(
        _matches(weights.parent, "*.pkl"),
        "name the vocabulary with --vocab",
        lambda path: bool(_words(path) & {"vocab", "itos"}),
        lambda path: _is_backward(path) == _is_backward(weights),
    )


def find_sentencepiece(weights: Path) -> Path | None:
    near = _matches(weights.parent, "*.model", "*/*.model")
    beside = _matches(weights.parent.resolve().parent, "spm/*.model", "tmp/spm.model")
    return _only(near or beside, "name the SentencePiece model with --spm")


def _is_backward(path: Path) -> bool:
    return direction_by_name(path) == "backward"


def _words(path: Path) -> set[str]:
    return set(re.findall("[a-z]+", path.name.lower()))


def _matches(folder: Path, *patterns: str) -> list[Path]:
    # An archive made on a Mac has a hidden twin of each file.
    return sorted(path for pattern in patterns for path in folder.glob(pattern) if not path.name.startswith("."))


def _only(paths: list[Path], fix: str, *preferences: Callable[[Path], bool]) -> Path | None:
    for prefer in preferences:
        paths = [path for path in paths if prefer(path)] or paths
    if len(paths) > 1:
        raise BranchFitError(f"both {paths[0]} and {paths[1]} may be meant: {fix}")
    return paths[0] if paths else None
