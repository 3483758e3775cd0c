"""What the LSTM encoders share: an embedding with dropout, and the reading of a document in either direction."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from branchfit.nn.dropout import keep_mask, masked
from branchfit.nn.encoders.base import Encoder, LayerSelection
from branchfit.nn.encoders.segments import segments
from branchfit.nn.lstm import Draw, LstmStack, run_window


def random_embedding(vocab_size: int, width: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(vocab_size, width).uniform_(-0.1, 0.1))


class RecurrentEncoder(Encoder):
    window = 256

    def embed(self, ids: Tensor, table: Tensor) -> Tensor:
        rows_kept = keep_mask((len(table), 1), self.active_dropouts.embedding, ids.device)
        return masked(functional.embedding(ids, table), None if rows_kept is None else rows_kept[ids])

    def read(
        self,
        stack: LstmStack,
        inputs: Tensor,
        mask: Tensor,
        draws: list[Draw],
        selection: LayerSelection,
        grad_tokens: int | None,
    ) -> list[Tensor]:
        """Run from left to right in windows. The state is carried between them, and the gradient is not."""
        plan, results = list(segments(mask, self.window)), []
        state = stack.initial_state(len(mask))
        for (start, _, rows), part in zip(plan, inputs.split([segment.size for segment in plan], 1), strict=True):
            within = start % self.window
            state = [values[:rows] if within else values[:rows].detach() for values in state]
            within_cap = grad_tokens is None or start - within < grad_tokens
            with torch.set_grad_enabled(torch.is_grad_enabled() and within_cap):
                outputs, state = run_window(part[:rows], state, draws, selection.cells)
            results.append([functional.pad(outputs[at], (0, 0, 0, 0, 0, len(mask) - rows)) for at in selection.layers])
        return [torch.cat(parts, 1) for parts in zip(*results, strict=True)]
