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
        self._draws, self._reached = stack.draw(1, Dropouts(), depth), 0
        # The state before each turn. A small tensor kept for each part would pin that part's freed memory in the heap.
        self._before = [state.expand(len(order) + 1, *state.shape).clone() for state in stack.initial_state(1)]

    def read(self, part: int, cells: bool = False) -> list[Tensor]:
        """Each layer's states, in the text's order."""
        while self._reached < self._turns[part]:
            self._run(self._reached, cells=False)
        return self._run(self._turns[part], cells)

    def _run(self, turn: int, cells: bool) -> list[Tensor]:
        inputs = self._inputs(self._order[turn])
        before = [states[turn] for states in self._before]
        outputs, after = run_window(inputs.flip(1) if self._backward else inputs, before, self._draws, cells)
        if turn == self._reached:
            self._reached += 1
            # Layers above the highest that is read are not run.
            for states, state in zip(self._before, after, strict=False):
                states[self._reached] = state
        return [layer.flip(1) for layer in outputs] if self._backward else outputs
