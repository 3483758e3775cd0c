"""A stack of LSTMs reads one long document part by part, and keeps only its states between the parts."""

from collections.abc import Callable

from torch import Tensor

from branchfit.nn.dropout import Dropouts
from branchfit.nn.encoders.base import PART_TOKENS
from branchfit.nn.lstm import LstmStack, run_window


def part_bounds(tokens: int) -> list[slice]:
    """The opening marker is a part of its own, since a backward language model reads it first."""
    return [slice(0, 1), *(slice(start, start + PART_TOKENS) for start in range(1, tokens, PART_TOKENS))]


class Sweep:
    """Parts can be asked for in any order. Those that the LSTMs read earlier are run first, once, for their state."""

    def __init__(
        self, stack: LstmStack, depth: int, inputs: Callable[[int], Tensor], order: list[int], backward: bool
    ) -> None:
        """`inputs` gives a part's [1, tokens, width], and `order` holds the parts as they are read."""
        self._inputs, self._order, self._backward = inputs, order, backward
        self._turns = {part: turn for turn, part in enumerate(order)}
        self._draws, self._before = stack.draw(1, Dropouts(), depth), [stack.initial_state(1)]

    def read(self, part: int, cells: bool = False) -> list[Tensor]:
        """Each layer's states, in the text's order."""
        while len(self._before) <= self._turns[part]:
            self._run(len(self._before) - 1, cells=False)
        return self._run(self._turns[part], cells)

    def _run(self, turn: int, cells: bool) -> list[Tensor]:
        inputs = self._inputs(self._order[turn])
        outputs, after = run_window(
            inputs.flip(1) if self._backward else inputs, self._before[turn], self._draws, cells
        )
        if turn == len(self._before) - 1:
            self._before.append([state.clone() for state in after])
        return [layer.flip(1) for layer in outputs] if self._backward else outputs
