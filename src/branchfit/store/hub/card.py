"""The card of a pushed model.

Whatever a user named, such as a class or a column, stands only as JSON in a fenced block. No line of that can close
the fence, so it is never read as Markdown, HTML or the card's YAML.
"""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

import yaml

from branchfit.nn.wordless import has_ngrams
from branchfit.store.head import SavedHead

_MOST_HEADS, _MOST_LABELS = 20, 200
_BASE_MODEL = re.compile(r"\w[\w.-]*/\w[\w.-]*(?=@[0-9a-f]{7}\b)", re.ASCII)

_USE = """\
A text classifier, trained with BranchFiT. Loading it runs none of the repository's code.

```python
import branchfit

model = branchfit.load("hf:{name}"{head})
```

`hf:{name}` also works as the model of every `branchfit` command, and as `pretrained=`."""
_TRAINED_ENCODER = "The encoder reveals words of the text that it was trained on."
_NGRAMS = "This head holds n-grams: words and pairs of words of its training text, as hashes that can be reversed."
_LEFT_OUT = (
    "This head was trained and calibrated with n-grams. They are words of its training text, and were left out of this "
    "copy, so its probabilities tend to be less confident than they should be."
)
_MEASURED = "The scores below, and any cut-offs for review, were measured without the n-grams."
_NOT_MEASURED = "It was not scored without them, and promises no accuracy when asked which texts to review."
_EXCERPTS = "This head holds a list of tokens of its training text, by which it chooses the passages of a long text."
_WHOLE_TEXTS = (
    "This head was trained on excerpts of long texts. The tokens that chose them were left out of this copy, so it "
    "reads whole texts, and has no scores."
)
_NO_SUMMARY = "The summary of its training rows was left out, so it cannot review texts or notice drift."


class SharedHead(NamedTuple):
    """A head as it is uploaded."""

    head: SavedHead
    scores: Mapping[str, float]
    """Those that are true of it, keyed as `test/accuracy`."""
    lost_ngrams: bool = False
    lost_excerpts: bool = False
    lost_summary: bool = False


def model_card(name: str, encoder: str, public_encoder: bool, heads: Mapping[str, SharedHead]) -> str:
    """`encoder` is its manifest's name."""
    front = {"library_name": "branchfit", "pipeline_tag": "text-classification", "tags": ["branchfit"]}
    if base := _BASE_MODEL.match(encoder):
        front["base_model"] = base[0]
    blocks = [
        f"---\n{yaml.safe_dump(front)}---",
        f"# `{name}`",
        _USE.format(name=name, head=", head=NAME" if len(heads) > 1 else ""),
        "## Encoder",
        _fenced(encoder),
        *([] if public_encoder else [_TRAINED_ENCODER]),
    ]
    for number, (head_name, shared) in enumerate(islice(heads.items(), _MOST_HEADS), 1):
        blocks += [f"## Head {number}" if len(heads) > 1 else "## Head", _fenced(_described(head_name, shared.head))]
        blocks += _notes(shared)
        if rows := list(_score_rows(shared)):
            blocks.append("\n".join(["| scored on | rows | metric | score |", "|---|---|---|---|", *rows]))
    if len(heads) > _MOST_HEADS:
        blocks.append(f"There are {len(heads) - _MOST_HEADS:,} more heads in `heads/`.")
    return "\n\n".join(blocks) + "\n"


def _described(name: str, head: SavedHead) -> dict[str, object]:
    own, labels = head.description, head.description.task.labels
    origin = {"model-labelled by": own.labelled_by} if own.labelled_by else {}
    return {
        "name": name,
        "task": own.task.kind,
        "head": own.head.kind,
        "adapter": own.adapter is not None,
        "text columns": own.text,
        **origin,
        "labels": labels[:_MOST_LABELS],
    } | ({"more labels": len(labels) - _MOST_LABELS} if labels[_MOST_LABELS:] else {})


def _notes(shared: SharedHead) -> Iterator[str]:
    if has_ngrams(shared.head.readout):
        yield _NGRAMS
    if shared.lost_ngrams:
        yield f"{_LEFT_OUT} {_MEASURED if shared.scores else _NOT_MEASURED}"
    if (excerpts := shared.head.description.excerpts) and excerpts.ids:
        yield _EXCERPTS
    if shared.lost_excerpts:
        yield _WHOLE_TEXTS
    if shared.lost_summary:
        yield _NO_SUMMARY


def _score_rows(shared: SharedHead) -> Iterator[str]:
    for split in ("test", "validation"):
        for metric in (*shared.head.description.task.headline, "calibration_error"):
            if (score := shared.scores.get(f"{split}/{metric}")) is not None:
                yield f"| {split} | {shared.scores[f'{split}/rows']:,.0f} | `{metric}` | {score:.4g} |"


def _fenced(value: object) -> str:
    text = json.dumps(value, indent=2, ensure_ascii=False)
    # Such as the line separators of Unicode, and the marks that reverse a line.
    plain = "".join(own if own.isprintable() or own == "\n" else json.dumps(own)[1:-1] for own in text)
    return f"```json\n{plain}\n```"
