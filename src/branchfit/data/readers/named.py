"""Named data sets, through `datasets`."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from branchfit.data.readers.records import Record, as_cell
from branchfit.errors import BranchFitError
from branchfit.files import digest
from branchfit.spec import Spec


class NamedSet(Spec):
    path: str
    """An id on the Hugging Face hub, or a folder laid out like one."""
    name: str | None = None
    revision: str | None = None
    train: str = "train"
    validation: str | None = None
    test: str | None = None
    unlabelled: str | None = None
    exclude: str | None = None
    """A split whose texts are left out of training."""
    label: str = "label"
    """The column that `label` stands for."""


class Split:
    def __init__(self, named: NamedSet, split: str) -> None:
        self._named, self._split = named, split
        self.name = f"{named.path} ({split})"

    @cached_property
    def _dataset(self) -> Any:
        import datasets

        named = self._named
        try:
            return datasets.load_dataset(named.path, named.name, split=self._split, revision=named.revision)
        except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
            cause = str(error).strip().partition("\n")[0][:200]
            raise BranchFitError(
                f"cannot load {self.name} ({cause}): check the name and the network, or give files with data.train"
            ) from None

    @property
    def fingerprint(self) -> str:
        # `datasets` derives this from the files' hashes, so a large set need not be read through.
        return digest(self._dataset._fingerprint, self._named.label)

    def records(self, wanted: Sequence[str]) -> Iterator[Record]:
        classes = {column: kind.names for column, kind in self._dataset.features.items() if hasattr(kind, "names")}
        for number, row in enumerate(self._dataset, 1):
            cells = {column: as_cell(value) for column, value in row.items()}
            for column, names in classes.items():
                # The hub marks an unlabelled row with -1.
                cells[column] = names[row[column]] if row[column] is not None and row[column] >= 0 else ""
            if self._named.label in cells:
                cells["label"] = cells[self._named.label]
            yield Record(f"{self.name} row {number}", cells)
