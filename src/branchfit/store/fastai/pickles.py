"""fastai's pickles, read as data. Nothing that a file names is imported or called, but torch's tensor builders."""

import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from branchfit.errors import BranchFitError

_CONTAINERS = ("fastcore.foundation.L", "fastai.text.transform.Vocab")
# An optimiser's state is saved beside the weights, and its rates are NumPy's numbers.
_OPTIMISER_PARTS = (
    *("fastcore.foundation.L", "numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)


class _Inert:
    """Takes the place of a class or a function, and only keeps the state that it is given."""

    state: object = None

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, state: object) -> None:
        self.state = state


class _ListUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Inert]:
        if f"{module}.{name}" not in _CONTAINERS:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        # A class of its own, since a pickle can set attributes on whatever it is handed.
        return type("Inert", (_Inert,), {})


def read_vocabulary(path: Path) -> list[str]:
    with path.open("rb") as file:
        try:
            tokens = _contents(_ListUnpickler(file).load())
        # A damaged pickle can raise almost anything.
        except Exception:
            tokens = None
    # A classifier's `dls.vocab` is its tokens, then its labels.
    if isinstance(tokens, list) and len(tokens) == 2:
        tokens = _contents(tokens[0])
    if not (isinstance(tokens, list) and tokens and all(isinstance(token, str) for token in tokens)):
        raise BranchFitError(
            f"{path} is not a plain list of tokens, and no code in it is run: give --vocab a pickle of "
            "list(dls.vocab), or in fastai 1 of data.vocab.itos"
        )
    return tokens


def _contents(value: Any) -> Any:
    if isinstance(value, _Inert) and isinstance(value.state, dict):
        return value.state.get("items", value.state.get("itos"))
    return value


def read_weights(path: Path) -> dict[str, Tensor]:
    with (
        path.open("rb") as file,
        torch.serialization.safe_globals([(_Inert, name) for name in _OPTIMISER_PARTS]),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:
            saved = None
    weights = saved.get("model", saved) if isinstance(saved, dict) else None
    if not (isinstance(weights, dict) and all(isinstance(value, Tensor) for value in weights.values())):
        raise BranchFitError(
            f"{path} is damaged or holds more than weights, and no code in it is run: give the .pth file of "
            "learn.save(NAME, with_opt=False), not an archive or the file of learn.export()"
        )
    return {str(name): tensor.detach().float() for name, tensor in weights.items()}
