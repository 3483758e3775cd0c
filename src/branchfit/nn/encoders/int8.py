"""Move a frozen encoder's LSTMs to int8."""

import torch

from branchfit.errors import BranchFitError
from branchfit.nn.encoders.base import Encoder, LayerSelection
from branchfit.nn.kernels.int8 import Int8Lstm

# Of the states' spread. Trained encoders measure about half of this.
_MOST_ERROR = 0.04


def use_int8(encoder: Encoder) -> None:
    if not encoder.lstm_inputs():
        raise BranchFitError(
            "int8 is for LSTMs, and for BERT, RoBERTa and XLM-RoBERTa up to the base size: use the precision auto"
        )
    for stack, embedding in encoder.lstm_inputs():
        for index, layer in enumerate(stack.layers):
            bounds = torch.ones(())
            if embedding is not None and not index:
                bounds = torch.maximum(embedding.amax(0), -embedding.amin(0)) + 1e-6
            layer.int8 = Int8Lstm(layer.weight_ih, layer.weight_hh, layer.bias_ih + layer.bias_hh, bounds)


def try_int8(encoder: Encoder, vocab_size: int) -> bool:
    """Only if its states on a fixed text stay near those in fp32. A barely trained LSTM's are too small for 8 bits."""
    if not encoder.lstm_inputs():
        return False
    ids = torch.randint(vocab_size, (2, 16), generator=torch.Generator().manual_seed(0))
    selection = ids, torch.ones_like(ids, dtype=torch.bool), LayerSelection((len(encoder.widths) - 1,))
    exact = encoder(*selection)[0].flatten(0, 1)
    use_int8(encoder)
    error = encoder(*selection)[0].flatten(0, 1) - exact
    if error.norm() <= _MOST_ERROR * (exact - exact.mean(0)).norm():
        return True
    for stack, _ in encoder.lstm_inputs():
        for layer in stack.layers:
            layer.int8 = None
    return False
