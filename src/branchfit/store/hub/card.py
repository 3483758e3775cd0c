"""The card of a pushed model.

Whatever a user named, such as a class or a column, stands only as JSON in a fenced block. No line of that can close
the fence, so it is never read as Markdown, HTML or the card's YAML.
"""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice

import yaml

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
_NGRAMS = "The model holds n-grams: words and pairs of words of its training text, as hashes that can be reversed."
_LEFT_OUT = "The model was trained with n-grams, which were left out of this copy. It was not scored without them."


def has_ngrams(head: SavedHead) -> bool:
    return head.readout.terms is not None and len(head.readout.terms.keys) > 0


def model_card(
    name: str, encoder: str, heads: Mapping[str, SavedHead], scores: Mapping[str, float], lost_ngrams: bool
) -> str:
    """`encoder` is its manifest's name. `scores` are keyed as `test/HEAD/accuracy`."""
    front = {"library_name": "branchfit", "pipeline_tag": "text-classification", "tags": ["branchfit"]}
    if base := _BASE_MODEL.match(encoder):
        front["base_model"] = base[0]
    blocks = [
        f"---\n{yaml.safe_dump(front)}---",
        f"# `{name}`",
        _USE.format(name=name, head=", head=NAME" if len(heads) > 1 else ""),
        *([_NGRAMS] if any(map(has_ngrams, heads.values())) else []),
        *([_LEFT_OUT] if lost_ngrams else []),
        "## Encoder",
        _fenced(encoder),
    ]
    for number, (own, head) in enumerate(islice(heads.items(), _MOST_HEADS), 1):
        blocks += [f"## Head {number}" if len(heads) > 1 else "## Head", _fenced(_described(own, head))]
        if not lost_ngrams and (rows := list(_score_rows(own, head, scores))):
            blocks.append("\n".join(["| scored on | rows | metric | score |", "|---|---|---|---|", *rows]))
    if len(heads) > _MOST_HEADS:
        blocks.append(f"There are {len(heads) - _MOST_HEADS:,} more heads in `heads/`.")
    return "\n\n".join(blocks) + "\n"


def _described(name: str, head: SavedHead) -> dict[str, object]:
    own, labels = head.description, head.description.task.labels
    return {
        "name": name,
        "task": own.task.kind,
        "head": own.head.kind,
        "adapter": own.adapter is not None,
        "text columns": own.text,
        "labels": labels[:_MOST_LABELS],
    } | ({"more labels": len(labels) - _MOST_LABELS} if labels[_MOST_LABELS:] else {})


def _score_rows(name: str, head: SavedHead, scores: Mapping[str, float]) -> Iterator[str]:
    for split in ("test", "validation"):
        for metric in head.description.task.headline:
            if (score := scores.get(f"{split}/{name}/{metric}")) is not None:
                yield f"| {split} | {scores[f'{split}/{name}/rows']:,.0f} | `{metric}` | {score:.4g} |"


def _fenced(value: object) -> str:
    text = json.dumps(value, indent=2, ensure_ascii=False)
    # Such as the line separators of Unicode, and the marks that reverse a line.
    plain = "".join(own if own.isprintable() or own == "\n" else json.dumps(own)[1:-1] for own in text)
    return f"```json\n{plain}\n```"
