"""A hub model's tokenizer, as it is stored."""

import copy
import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from branchfit.files import digest
from branchfit.runtime.hub_tokenizer import FRAME_FILE, RULES_FILE, BaseHubTokenizer, Frame
from branchfit.text.emoji import emoji_names
from branchfit.text.tokenizer import Tokenizer


class HubTokenizer(BaseHubTokenizer, Tokenizer):
    kind = "hub"

    def __init__(self, rules: str, frame: Frame) -> None:
        super().__init__(rules, frame)
        self._rules = rules

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._rules, _members(replace(self.frame, emoji={})))

    @property
    def names_emoji(self) -> bool:
        return bool(self.frame.emoji)

    @property
    def field_marker(self) -> int | None:
        return next((token for token in self.frame.between if token in self.frame.reserved), None)

    def with_emoji_names(self) -> Self:
        if self.names_emoji or self.frame.unknown is None:
            return self
        names = emoji_names()
        encoded = zip(names, self._unframed(list(names)), strict=True)
        lacking = {emoji: names[emoji] for emoji, ids in encoded if self.frame.unknown in ids}
        naming = copy.copy(self)
        naming.frame = replace(self.frame, emoji=lacking)
        return naming

    def save(self, folder: Path) -> None:
        frame = json.dumps(_members(self.frame), ensure_ascii=False, separators=(",", ":"))
        (folder / RULES_FILE).write_bytes(self._rules.encode())
        (folder / FRAME_FILE).write_bytes(frame.encode())

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls((folder / RULES_FILE).read_bytes().decode(), Frame.from_json((folder / FRAME_FILE).read_bytes()))


def _members(frame: Frame) -> dict[str, Any]:
    """Less the optional ones that are empty, so that a model that is fetched again still fits its old heads."""
    return {name: value for name, value in vars(frame).items() if value or name not in ("emoji", "blank")}
