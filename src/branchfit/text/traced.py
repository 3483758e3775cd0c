"""Text that is rewritten by rules, and remembers where each of its characters came from."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

Origin = tuple[int, int]
"""A range of the first text. It is empty for a character that a rule has inserted."""


class StandIn(NamedTuple):
    """New text that stands for a range of the text being rewritten."""

    text: str
    start: int
    end: int


Parts = Sequence[str | StandIn]
"""What replaces a match. A plain string is an insertion."""


class TracedText(NamedTuple):
    text: str
    origins: list[Origin] | None
    """One for each character, or None where only the text is wanted, which is much faster."""


class Rule:
    def __init__(self, pattern: str, replace: Callable[[re.Match[str]], Parts]) -> None:
        self._pattern, self._replace = re.compile(pattern), replace

    def __call__(self, source: TracedText) -> TracedText:
        if source.origins is None:
            return TracedText(self._pattern.sub(self._replacement_text, source.text), None)
        texts: list[str] = []
        origins: list[Origin] = []
        done = 0
        for match in self._pattern.finditer(source.text):
            for part in (StandIn(source.text[done : match.start()], done, match.start()), *self._replace(match)):
                texts.append(part if isinstance(part, str) else part.text)
                origins += _origins(part, source.origins, origins[-1][1] if origins else 0)
            done = match.end()
        return TracedText("".join(texts) + source.text[done:], origins + source.origins[done:])

    def _replacement_text(self, match: re.Match[str]) -> str:
        return "".join([part if isinstance(part, str) else part.text for part in self._replace(match)])


def _origins(part: str | StandIn, before: list[Origin], position: int) -> list[Origin]:
    if isinstance(part, str):
        return [(position, position)] * len(part)
    if len(part.text) == part.end - part.start:
        return before[part.start : part.end]
    return [(before[part.start][0], before[part.end - 1][1])] * len(part.text)


def kept(match: re.Match[str], group: int | str = 0) -> StandIn:
    return StandIn(match[group], *match.span(group))


def substitute(pattern: str, new: str) -> Rule:
    return Rule(pattern, lambda match: [StandIn(new, *match.span())])
