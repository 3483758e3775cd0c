"""What a task makes its labels from: a cell as written, which may hold a list or an object."""

import ast
import json
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from enum import Enum

from branchfit.errors import BranchFitError

Value = str | list["Value"] | dict[str, "Value"]
"""A cell as written. A missing one is the empty string."""
Cell = str | list[str]
"""A row's label, or its labels."""

FLAGS = dict.fromkeys(("1", "1.", "1.0", "true", "yes", "x"), True) | dict.fromkeys(
    ("0", "0.", "0.0", "false", "no", ""), False
)
# The keys under which Label Studio keeps an answer that is about the whole text.
_ANSWERS = ("choices", "taxonomy", "rating", "number")
_QUOTED = r"""(?:"((?:[^"\\]|\\.)*+)"|'((?:[^'\\]|\\.)*+)')"""
_QUOTED_LIST = re.compile(rf"[\[({{]\s*+(?:(?:np\.str_\()?{_QUOTED}(?:\)(?!$))?\s*+,?\s*+)++[\])}}]", re.DOTALL)
_STRUCTURE = re.compile(r"""\{\s*["'}]|\{\s*\d+\s*:|\[\s*(?:["'\[{]|\]$)""")
_WHOLE_FLOAT = re.compile(r"-?\d+\.0+")
_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\['\"\\]")
# Joiners are not among the invisible ones, since they change how Persian and emoji look.
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff\ufe0f\u202a\u202b\u202c\u2066\u2067\u2069"))
_TYPOGRAPHY = str.maketrans("‘’“”‐‑–", "''\"\"---")
_OTHER_WIDTH = re.compile("[\uff01-\uffee]+")
# In Latin, Chinese and Indic scripts. An ellipsis is no full stop.
_FULL_STOP = re.compile(r"(?<=[^.。। ])[.。।]$")


class Literal(str):
    """A number, a truth value or, when empty, a null. It is spelled as JSON spells it."""

    __slots__ = ()


class ClassNumber(Literal):
    """One whose file also stores the class's name. That is empty for an unlabelled row."""

    name: str


def as_value(value: object) -> Value:
    """A typed format's or a caller's value, spelled as a CSV export would spell it."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str):
        return str(value.value) if isinstance(value, Enum) else value
    if isinstance(value, list | tuple | set | frozenset):
        return [as_value(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): as_value(item) for key, item in value.items()}
    if hasattr(value, "as_py"):  # A scalar from Arrow
        return as_value(value.as_py())
    if hasattr(value, "to_list"):  # A list from Polars
        return as_value(value.to_list())
    # NaN differs from itself, and pandas' NA does not say whether it does.
    if value is None or (value != value) is not False:
        return Literal("")
    if isinstance(value, bool):
        return Literal("true" if value else "false")
    if isinstance(value, int | float | Decimal) and abs(value) != float("inf"):
        # pandas and spreadsheets store whole numbers as floats.
        return Literal(int(value) if value == int(value) else value)
    return str(value)


def typed_form(label: str) -> str:
    """How `as_value` spells the whole number or the truth value that a label spells, such as 1.0 or True."""
    if label.casefold() in ("true", "false"):
        return label.casefold()
    return label.partition(".")[0] if _WHOLE_FLOAT.fullmatch(label) else label


def reader_key(label: str) -> str:
    """Equal for names that a reader cannot tell apart. Case can be seen, so "US" and "us" differ."""
    if not label.isascii():
        label = _OTHER_WIDTH.sub(lambda wide: unicodedata.normalize("NFKC", wide[0]), label)
        label = unicodedata.normalize("NFC", label.translate(_INVISIBLE).translate(_TYPOGRAPHY))
    return " ".join(label.split())


def label_key(label: str) -> str:
    """Equal for labels that are the same to a reader. People and language models often end one with a full stop."""
    return _FULL_STOP.sub("", reader_key(label))


def as_json(value: Value) -> str:
    """With each number as it was written."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{as_json(key)}: {as_json(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_json, value))}]"
    return (value or "null") if isinstance(value, Literal) else json.dumps(value, ensure_ascii=False)


def parse_json(text: str) -> Value:
    # Numbers stay as written, so that the labels 1.10 and 1.1 stay apart.
    return as_value(json.loads(text, parse_float=Literal, parse_int=Literal, parse_constant=lambda _: None))


def labels_in(value: Value) -> Cell:
    """Plain text stays text. A list or an object, or text that spells one, becomes its labels or is refused."""
    if isinstance(value, str):
        value = structured(value)
    if isinstance(value, str):
        return whole_characters(value)
    if isinstance(value, list):
        if any(isinstance(item, list) for item in value):
            raise _not_labels(value)
        found = (labels_in(item) if isinstance(item, dict) else [whole_characters(str(item))] for item in value)
        return [label for labels in found for label in labels]
    if len(value) == 1 and (kind := next(iter(value))) in _ANSWERS:
        answers = answer if isinstance(answer := value[kind], list) else [answer]
        # A taxonomy's answer is a path from its root.
        return labels_in(["/".join(map(str, item)) if isinstance(item, list) else item for item in answers])
    flags = {name: FLAGS.get(str(flag).strip().casefold()) for name, flag in value.items()}
    if None in flags.values():
        raise _not_labels(value)
    return [whole_characters(name) for name, is_set in flags.items() if is_set]


def is_blank(value: Value) -> bool:
    """Whether a cell says nothing. An empty list says something, and spaCy's empty object does not."""
    if isinstance(value, dict):
        return all(map(is_blank, value.values()))
    return isinstance(value, str) and value.strip() in ("", "{}")


def only_label(value: Value) -> str:
    """Empty if there is none."""
    labels = labels_in(value)
    if isinstance(labels, list) and labels[1:]:
        raise BranchFitError(f"the label {labels[:5]!r} is a list: give each row one label, or use task=multi_label")
    return "".join(labels)


def whole_characters(name: str) -> str:
    """A text can do without half an emoji, but two names might differ in nothing else."""
    if not name.isascii() and re.search("[\ud800-\udfff]", name):
        raise BranchFitError(f"{name[:40]!a} holds half a character, or bytes that are not UTF-8: retype it")
    return str(name)


def structured(text: str) -> Value:
    """What a JSON writer, pandas or NumPy put into a cell."""
    stripped = text.strip()
    if _QUOTED_LIST.fullmatch(stripped):
        # NumPy writes no commas, and Python's own parser would join its items into one.
        return [_ESCAPES.sub(_unescaped, double or single) for double, single in re.findall(_QUOTED, stripped)]
    if stripped in ("()", "set()"):
        return []
    if not _STRUCTURE.match(stripped):
        return text
    with suppress(ValueError, RecursionError):
        return parse_json(stripped)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return as_value(ast.literal_eval(stripped))
    raise BranchFitError(
        f"the label {stripped[:60]!r} starts like a list or an object, but is not a whole one: export the file again"
    )


def _not_labels(value: Value) -> BranchFitError:
    return BranchFitError(
        f"the label {as_json(value)[:60]} is not a list of classes, or an object with 0 or 1 for each class: "
        "name the field that holds the class, as in --label tags.name, or export labels with no spans or scores"
    )


def _unescaped(escape: re.Match[str]) -> str:
    if escape[0][1] != "u":
        return escape[0][1]
    return bytes.fromhex(escape[0].replace("\\u", "")).decode("utf-16-be", "surrogatepass")
