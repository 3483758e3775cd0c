"""Named data sets, through `datasets`."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from branchfit.data.readers.records import Record
from branchfit.errors import BranchFitError
from branchfit.files import digest
from branchfit.spec import Spec
from branchfit.tasks.cell import ClassNumber

# A set's fingerprint follows its repository's commit, so an edit of its README would keep a run from resuming.
_COMMITS: dict[tuple[str, str | None], str] = {
    ("CogComp/trec", "refs/convert/parquet"): "65752bf53af25bc935a0dce92fb5b6c930728450",
    ("Salesforce/wikitext", None): "b08601e04326c79dfdd32d625aee71d232d685c3",
    ("stanfordnlp/imdb", None): "e6281661ce1c48d982bc483cf8a173c1bbeb5d31",
    ("wikimedia/wikipedia", None): "b04c8d1ceb2f5cd4588862100d08de323dccfbaa",
}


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
        revision = _COMMITS.get((named.path, named.revision), named.revision)
        try:
            return datasets.load_dataset(named.path, named.name, split=self._split, revision=revision)
        except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
            cause = str(error).strip().partition("\n")[0][:200]
            raise BranchFitError(
                f"cannot load {self.name} ({cause}): check the name and the network, or give files with data.train"
            ) from None

    @property
    def fingerprint(self) -> str:
        # `datasets` derives this from the files' hashes, so a large set need not be read through.
        return digest(self._dataset._fingerprint, self._named.label)

    def records(self, text: Sequence[str], others: Sequence[str] = ()) -> Iterator[Record]:
        from branchfit.data.readers.arrow import class_names, named_cells

        names = class_names(self._dataset.features.to_dict())
        for number, row in enumerate(self._dataset, 1):
            place = f"{self.name} row {number}"
            cells = {
                column: cell.name if isinstance(cell, ClassNumber) else cell
                for column, cell in named_cells(row, names, place).items()
            }
            if self._named.label in cells:
                cells["label"] = cells[self._named.label]
            yield Record(place, cells)
