"""What the user says of the classes, and the text that an encoder reads for each."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from branchfit.errors import BranchFitError
from branchfit.runtime.texts import checked_text
from branchfit.tasks.cell import label_key, whole_characters
from branchfit.text.tokenizer import Document

_MOST_BYTES = 1_000_000
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
# Three letters, or one of a script in which one can be a word.
_WORD = re.compile(r"[^\W\d_]{3}|[\u2e80-\ud7ff]")


def described_classes(value: object) -> object:
    """A list of names, or the path of a YAML file, becomes a mapping from each name to its description."""
    if isinstance(value, str):
        value = _read(Path(value).expanduser())
    if isinstance(value, list | tuple):
        if repeated := [name for at, name in enumerate(value) if name in value[:at]]:
            raise ValueError(f"data.classes names {repeated[0]!r} twice: give each class once")
        value = {name if isinstance(name, str) else str(name): "" for name in value}
    if not isinstance(value, Mapping):
        return value
    # Their rows become one class, so a second name would be a class with no row, which takes the first one's texts.
    first_spellings = {label_key(str(name)): name for name in reversed(list(value))}
    value = {name: text for name, text in value.items() if first_spellings[label_key(str(name))] == name}
    if len(value) < 2 or not all(str(name).strip() for name in value):
        raise ValueError("data.classes needs two classes or more, each with a name: write them as [billing,delivery]")
    if odd := [name for name, text in value.items() if not isinstance(text, str | None)]:
        raise ValueError(f"the description of the class {odd[0]!r} is not one text: write `name: description`")
    return {whole_characters(str(name)): checked_text(text or "", "a description") for name, text in value.items()}


def checked_classes(value: object) -> dict[str, str]:
    """As `described_classes`, outside the settings. There are none for None."""
    try:
        classes = described_classes(value) if value is not None else {}
    except ValueError as error:
        raise BranchFitError(
            str(error).replace("data.classes", "--classes").replace("[billing,delivery]", "billing,delivery")
        ) from None
    if not isinstance(classes, dict):
        raise BranchFitError("give the classes as a list of names, or a mapping of names to descriptions")
    return classes


def _read(path: Path) -> object:
    if not path.is_file():
        raise ValueError(
            f"no file is at {str(path)!r}: give data.classes a YAML file, or a list such as [billing,delivery]"
        )
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path} is over the limit of {_MOST_BYTES:,} bytes for a file of classes: check data.classes")
    try:
        # This loader keeps `no`, `007` and `null` as the names that they are.
        value = yaml.load(path.read_bytes(), _Strings)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split())[:200]
        raise ValueError(f"{path} is not YAML ({cause}): write a line `name: description` for each class") from None
    if not isinstance(value, list | dict) or not all(isinstance(name, str) for name in value):
        raise ValueError(f"{path} lists no classes: write a line `name: description` for each")
    return value


class _Strings(yaml.BaseLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:  # type: ignore[type-arg]
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.YAMLError("a class is named twice")
        return mapping


def name_documents(labels: Sequence[str], descriptions: Mapping[str, str] | None) -> list[Document]:
    """One for each label, or none if most are codes such as `0` or `A`, which mean nothing to an encoder."""
    texts = []
    for label in labels:
        name = " ".join(_CAMEL_CASE.sub(" ", label).replace("_", " ").split())
        description = (descriptions or {}).get(label, "").strip()
        texts.append(f"{name}: {description}" if description and _WORD.search(name) else description or name)
    meaningful = sum(map(is_meaningful, texts))
    return [(text,) for text in texts] if 2 * meaningful >= len(texts) > 1 else []


def is_meaningful(name: str) -> bool:
    return bool(_WORD.search(name))
