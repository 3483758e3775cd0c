"""A head's file: its weights, any adapter, its summary, its labels and settings, and the fingerprint of its encoder."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from operator import not_
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import quote, unquote

from pydantic import Field, ValidationError, model_validator
from torch import Tensor

from branchfit.data.inputs import DataSettings
from branchfit.errors import BranchFitError
from branchfit.nn.adapter import Adapter, AdapterLayout
from branchfit.nn.heads import HeadSpec
from branchfit.nn.layers import LayersSpec
from branchfit.nn.readout import Readout
from branchfit.nn.summary import Evidence, PackedClusters, Summary
from branchfit.runtime.excerpts import Excerpts
from branchfit.spec import Spec, first_problem
from branchfit.store.learned_rows import LearnedRows, save_learned_rows
from branchfit.store.tensors import (
    DamagedFileError,
    halve_matrices,
    load_weights,
    opened,
    read_tensors,
    write_tensors,
    written_description,
)
from branchfit.tasks import TaskSpec
from branchfit.tasks.cell import whole_characters
from branchfit.tasks.taxonomy import Taxonomy

_SUFFIX = ".safetensors"
_ADAPTER, _SUMMARY, _TERMS = "adapter.", "summary.", "terms."
_UNADAPTED = "unadapted."
_LONGEST_FILE_NAME = 255


class HeadDescription(Spec):
    encoder: str
    """The fingerprint of the encoder and its tokenizer."""
    text: tuple[str, ...] = Field(min_length=1)
    label: tuple[str, ...]
    group: tuple[str, str] | None = None
    """The column and value of the rows that it was trained on."""
    task: TaskSpec
    layers: LayersSpec
    head: HeadSpec
    adapter: AdapterLayout | None = None
    encoding: str = "utf-8"
    """That of the files that it was trained on."""
    int8: bool = False
    """Whether it learned from states in int8."""
    # Left out when false, since a service that learns knows its base heads by their descriptions.
    emoji_names: bool = Field(False, exclude_if=not_)
    """Whether it learned from texts in which emoji were named."""
    labelled_by: str | None = Field(None, exclude_if=not_)
    """The language model whose answers it learned."""
    taxonomy: Taxonomy | None = Field(None, exclude_if=not_)
    """That of which its label column is a level."""
    corrected: bool = Field(False, exclude_if=not_)
    """Of a level: whether it has learned corrections since the taxonomy was fitted."""
    excerpts: Excerpts | None = Field(None, exclude_if=not_)
    """How it cuts a long text down. Without them it reads every token."""

    @model_validator(mode="after")
    def _check_level(self) -> Self:
        if self.taxonomy is None:
            return self
        columns = dict(zip(self.taxonomy.levels, zip(*self.taxonomy.paths, strict=True), strict=True))
        on_paths = columns.get(self.label[0]) if len(self.label) == 1 else None
        if self.task.kind != "single_label" or on_paths is None or not set(on_paths) <= set(self.task.labels):
            raise ValueError("it is no level of its taxonomy")
        return self


@dataclass(frozen=True)
class SavedHead:
    description: HeadDescription
    readout: Readout
    summary: Summary | None = None
    """Heads of format 1 have none, nor have those made from the classes' names alone."""
    learned: LearnedRows | None = None
    """None where it is not known which rows it learned, as for a head from before release 0.3, or a pushed one."""
    relatives: Mapping[str, "SavedHead"] = field(default_factory=dict, compare=False)
    """The other levels of its taxonomy, which have a say in its answers. They have files of their own."""

    @property
    def level(self) -> str:
        """Its label column, which is its name unless it is a group's or was renamed."""
        return self.description.label[0] if len(self.description.label) == 1 else "label"

    def tokens_read(self, ids: Sized) -> int:
        excerpts = self.description.excerpts
        return min(len(ids), excerpts.tokens) if excerpts else len(ids)

    def alone(self) -> "SavedHead":
        """With its own logits, which corrections change."""
        return replace(self, relatives={}) if self.relatives else self

    @classmethod
    def of(
        cls,
        readout: Readout,
        task: TaskSpec,
        encoder: str,
        data: DataSettings,
        label: tuple[str, ...],
        group: tuple[str, str] | None = None,
        summary: Summary | None = None,
        int8: bool = False,
        emoji_names: bool = True,
        taxonomy: Taxonomy | None = None,
        learned: LearnedRows | None = None,
        excerpts: Excerpts | None = None,
    ) -> Self:
        description = HeadDescription(
            encoder=encoder,
            text=data.text,
            label=label,
            group=group,
            task=task,
            layers=readout.layers_spec,
            head=readout.head_spec,
            adapter=readout.selection.adapter.layout if readout.selection.adapter else None,
            encoding=data.encoding,
            int8=int8,
            emoji_names=emoji_names,
            taxonomy=taxonomy,
            labelled_by=data.labelled_by,
            excerpts=excerpts,
        )
        if summary and data.validates_on_model_labels:
            summary = summary.unmeasured()
        return cls(description, readout, summary, learned)

    def without_adapter(self) -> "SavedHead":
        """For its mean states and their novelty. It is this head itself if no summary was made without an adapter."""
        if not (self.summary and self.summary.unadapted):
            return self
        return SavedHead(self.description, self.readout.without_adapter(), self.summary.unadapted)


def head_path(model: Path, name: str) -> Path:
    # A leading dot would hide the file.
    encoded = quote(name, safe="")
    return model / "heads" / (("%2E" + encoded[1:] if encoded.startswith(".") else encoded) + _SUFFIX)


def head_paths(model: Path, names: Iterable[str]) -> dict[str, Path]:
    """Names that differ only in case get files that differ on any disk, by encoding their capitals too."""
    paths = {name: head_path(model, name) for name in names}
    counts = Counter(path.name.lower() for path in paths.values())
    return {
        name: path.with_name(re.sub("%..|[A-Z]", _encode_capital, path.name)) if counts[path.name.lower()] > 1 else path
        for name, path in paths.items()
    }


def _encode_capital(found: re.Match[str]) -> str:
    return found[0] if found[0].startswith("%") else f"%{ord(found[0]):02X}"


def check_head_name(name: str) -> None:
    if len(head_path(Path(), whole_characters(name)).name) > _LONGEST_FILE_NAME:
        raise BranchFitError(f"the name {name[:40]!r} is too long for a head's file: shorten it")


def head_files(model: Path) -> dict[str, Path]:
    paths = sorted((model / "heads").glob(f"*{_SUFFIX}"))
    return {unquote(path.name.removesuffix(_SUFFIX)): path for path in paths if not path.name.startswith(".")}


class StoredHead(NamedTuple):
    """What a head's file holds."""

    tensors: dict[str, Tensor]
    description: dict[str, Any]
    learned: LearnedRows | None = None
    """This has a file of its own."""


def save_heads(model: Path, heads: Mapping[str, SavedHead]) -> None:
    for name, path in head_paths(model, heads).items():
        save_head(path, heads[name])
        learned = heads[name].learned
        # Heads that are saved without their encoder are only there to be copied.
        if learned and (model / "encoder").is_dir():
            save_learned_rows(path, learned)


def save_head(path: Path, head: SavedHead) -> None:
    contents = stored(head)
    write_tensors(path, contents.tensors, contents.description)


def stored(head: SavedHead) -> StoredHead:
    adapter = head.readout.selection.adapter
    tensors = {**head.readout.state_dict(), **(adapter.state_dict(prefix=_ADAPTER) if adapter else {})}
    written = head.description.model_dump(mode="json")
    for prefix, summary in (("", head.summary), (_UNADAPTED, head.summary and head.summary.unadapted)):
        if summary:
            tensors |= {prefix + _SUMMARY + name: tensor for name, tensor in summary.packed._asdict().items()}
            written[f"{prefix}evidence"] = summary.evidence.model_dump(mode="json")
    on_cpu = {name: tensor.detach().cpu() for name, tensor in halve_matrices(tensors).items()}
    return StoredHead(on_cpu, written, head.learned)


def head_labels(path: Path) -> list[str]:
    """None from a file that cannot be read."""
    try:
        return list(read_tensors(path)[1]["task"]["labels"])
    except (KeyError, OSError, BranchFitError):
        return []


def learned_in_int8(path: Path) -> bool:
    return _is_set(path, "int8")


def learned_emoji_names(path: Path) -> bool:
    return _is_set(path, "emoji_names")


def _is_set(path: Path, flag: str) -> bool:
    """A file that cannot be read is left for `load_head` to refuse."""
    try:
        with opened(path) as file:
            return bool(written_description(file).get(flag))
    except (AttributeError, OSError, BranchFitError):
        return True


def load_head(path: Path, fingerprint: str, encoder_widths: list[int]) -> SavedHead:
    return restored(StoredHead(*read_tensors(path)), encoder_widths, fingerprint, path)


def restored(
    head: StoredHead, encoder_widths: Sequence[int], fingerprint: str | None = None, path: Path = Path("the head")
) -> SavedHead:
    """`fingerprint` is that of the encoder that it must belong to, and `path` names it in an error."""
    tensors = dict(head.tensors)
    written = dict(head.description)
    try:
        evidence = {
            prefix: Evidence.model_validate(written.pop(key))
            for prefix in (_UNADAPTED, "")
            if (key := f"{prefix}evidence") in written
        }
        description = HeadDescription.model_validate(written)
    except ValidationError as error:
        raise DamagedFileError(path, f"is not a valid head ({first_problem(error)})") from None
    if fingerprint not in (None, description.encoder):
        raise BranchFitError(
            f"{path} was trained on another encoder or tokenizer: use it with its own, or train it again on this one"
        )
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise DamagedFileError(path, "holds weights that are not finite")
    readout = Readout(description.layers, description.head, encoder_widths, len(description.task.labels))
    if description.adapter:
        load_weights(adapter := Adapter(description.adapter), _taken(tensors, _ADAPTER), path)
        readout.read_through(adapter.requires_grad_(False))
    if any(name.startswith(_TERMS) for name in tensors):
        readout.add_terms()

    def summary_at(prefix: str, outputs: int, unadapted: Summary | None = None) -> Summary | None:
        if prefix not in evidence:
            return None
        return Summary.of(PackedClusters(**_taken(tensors, prefix + _SUMMARY)), evidence[prefix], outputs, unadapted)

    try:
        summary = summary_at("", readout.outputs, summary_at(_UNADAPTED, 1))
    except (TypeError, RuntimeError):
        raise DamagedFileError(path, "does not fit its own description") from None
    load_weights(readout, tensors, path)
    return SavedHead(description, readout.eval().requires_grad_(False), summary, head.learned)


def _taken(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}
