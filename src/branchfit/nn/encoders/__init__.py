"""Encoders, and the table of their kinds."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

from branchfit.nn.encoders.awd_lstm import AwdLstm, AwdLstmSpec, Pair, PairSpec
from branchfit.nn.encoders.base import Encoder
from branchfit.nn.encoders.bilstm import BiLstm, BiLstmSpec
from branchfit.nn.encoders.hub import HubEncoder, HubSpec
from branchfit.nn.randomness import BUILDING_LAYERS

ArchitectureSpec = Annotated[AwdLstmSpec | BiLstmSpec, Field(discriminator="kind")]
"""The encoders that can start from random weights."""
EncoderSpec = Annotated[AwdLstmSpec | BiLstmSpec | PairSpec | HubSpec, Field(discriminator="kind")]

ENCODERS: dict[str, Callable[[Any, int], Encoder]] = {
    "awd_lstm": AwdLstm,
    "bilstm": BiLstm,
    "pair": Pair,
    "hub": HubEncoder,
}


def build_encoder(spec: EncoderSpec, vocab_size: int) -> Encoder:
    with BUILDING_LAYERS:
        return ENCODERS[spec.kind](spec, vocab_size)
