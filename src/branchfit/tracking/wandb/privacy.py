"""What W&B is told of a run's settings, metrics and surroundings.

In private, things pass because they are known to be ours, and not because they fail to look like the user's.
"""

import re
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from branchfit.settings.logger import LoggerSettings
from branchfit.settings.run import BASELINES, LABELS_ALONE, Settings
from branchfit.tasks.base import Metrics

MOST_HEADS = 50
"""W&B's pages slow down with thousands of keys. The scores of further heads go only into a table."""
HIDDEN = "(private)"

_SPLIT = rf"(?:(?:{'|'.join([*BASELINES, LABELS_ALONE, 'majority'])})/)?[a-z]+"
_OF_A_HEAD = re.compile(rf"({_SPLIT})/(.+)/([^/]+)", re.DOTALL)
_OF_THE_RUN = re.compile(rf"({_SPLIT}/)?[^/]+")

# Warnings and errors quote texts. Saved code includes the checkout's diff, which may be of a data file.
_WITHOUT_TEXT: dict[str, Any] = {"console": "off", "save_code": False}
# The command line, the working folder and the git remote name users' files and labels.
_PRIVATE: dict[str, Any] = {
    "disable_git": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "label_disable": True,
    "host": "private",
    "program": "branchfit",
}


def client_settings(logger: LoggerSettings) -> dict[str, Any]:
    """What W&B's client must not gather by itself, whatever its variables and the account's settings say."""
    if logger.with_text:
        return {}
    return _WITHOUT_TEXT | (_PRIVATE if logger.private else {})


def shared_settings(settings: Settings) -> dict[str, Any]:
    if settings.logger.private:
        return {key: value for key, value in _without_text(settings).items() if key != "trial"}
    return settings.model_dump(mode="json", exclude={"trial"})


def _without_text(value: Any, choices: frozenset[object] = frozenset()) -> Any:
    """Keeps numbers, and the strings that the schema itself lists. A mapping's keys are labels."""
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        return {key: _without_text(getattr(value, key), _choices(field.annotation)) for key, field in fields.items()}
    if isinstance(value, tuple | list):
        return [_without_text(item, choices) for item in value]
    if value is None or isinstance(value, int | float) or (isinstance(value, str) and value in choices):
        return value
    return HIDDEN


def _choices(annotation: object) -> frozenset[object]:
    if get_origin(annotation) is Literal:
        return frozenset(get_args(annotation))
    return frozenset().union(*map(_choices, get_args(annotation)))


class MetricNames:
    """A head's name is a column or a group's value, so in private it gets a number, in order of appearance."""

    def __init__(self, private: bool) -> None:
        self.private = private
        self._heads: dict[str, int] = {}

    def head(self, name: str) -> str:
        number = self._heads.setdefault(name, len(self._heads))
        return f"head_{number}" if self.private else name

    def shared(self, metrics: Metrics) -> Metrics:
        shared = {}
        for key, value in metrics.items():
            if parts := split_by_head(key):
                split, head, metric = parts
                name = self.head(head)
                if self._heads[head] < MOST_HEADS:
                    shared[f"{split}/{name}/{metric}"] = value
            elif _OF_THE_RUN.fullmatch(key):
                shared[key] = value
        return shared


def split_by_head(key: str) -> tuple[str, ...] | None:
    """The split, the head's name and the metric, for a key such as `tfidf/test/NAME/accuracy`."""
    found = None if _OF_THE_RUN.fullmatch(key) else _OF_A_HEAD.fullmatch(key)
    return found.groups() if found else None
