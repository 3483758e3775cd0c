"""fastai's AWD-LSTM weights, as an encoder and a decoder."""

from itertools import count, takewhile
from pathlib import Path

import torch
from torch import Tensor

from branchfit.console import log
from branchfit.errors import BranchFitError
from branchfit.nn.encoders.awd_lstm import AwdLstm, AwdLstmSpec, Direction

# A language model, a saved encoder, a classifier.
_PREFIXES = ("0.", "", "0.module.")
# Version 1 also saves `module.weight_hh_l0`, which may be a copy with dropout applied.
_LAYER = {
    "weight_ih": "module.weight_ih_l0",
    "weight_hh": "weight_hh_l0_raw",
    "bias_ih": "module.bias_ih_l0",
    "bias_hh": "module.bias_hh_l0",
}
# Each known by a part of its weights' names.
_REFUSED = {
    ".linear.": "a QRNN, as MultiFiT's models are",
    ".mhra.": "a transformer",
    "_l0_reverse": "an LSTM with bidir=True",
    "module.weight_hh_l0_raw": "a model of fastai 0.7, whose tokens follow other rules",
}


def to_encoder(weights: dict[str, Tensor], direction: Direction, path: Path) -> AwdLstm:
    for sign, what in _REFUSED.items():
        if any(sign in name for name in weights):
            raise BranchFitError(f"{path} is {what}: only a one-way AWD_LSTM of fastai 1 or 2 can be imported")
    try:
        prefix = next(prefix for prefix in _PREFIXES if f"{prefix}encoder.weight" in weights)
        layers = list(takewhile(lambda index: f"{prefix}rnns.{index}.weight_hh_l0_raw" in weights, count()))
        renamed = {"embedding": weights[f"{prefix}encoder.weight"]} | {
            f"stacks.0.{index}.{ours}": weights[f"{prefix}rnns.{index}.{theirs}"]
            for index in layers
            for ours, theirs in _LAYER.items()
        }
        (vocab_size, width), (_, hidden) = renamed["embedding"].shape, renamed["stacks.0.0.weight_hh"].shape
        # With no memory of its own, so that sizes are checked before they are allocated.
        with torch.device("meta"):
            encoder = AwdLstm(
                AwdLstmSpec(embedding=width, hidden=hidden, layers=len(layers), direction=direction), vocab_size
            )
        encoder.load_state_dict({name: tensor.clone() for name, tensor in renamed.items()}, assign=True)
    except (StopIteration, KeyError, ValueError, RuntimeError):
        raise BranchFitError(
            f"{path} is not a whole AWD_LSTM: give the .pth file of learn.save() or learn.save_encoder()"
        ) from None
    return encoder


def to_decoder(weights: dict[str, Tensor], embedding: Tensor) -> dict[str, Tensor] | None:
    if "1.decoder.weight" not in weights:
        return None
    if not torch.equal(weights["1.decoder.weight"], embedding):
        log.warning("the decoder is not tied to the embedding, so it is left out: stage=finetune starts a tied one")
        return None
    return {"bias": weights.get("1.decoder.bias", torch.zeros(len(embedding)))}
