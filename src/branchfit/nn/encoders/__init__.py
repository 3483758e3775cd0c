"""Encoders, and the table of their kinds."""

from collections.abc import Callable
from typing import Any

from branchfit.nn.encoders.awd_lstm import AwdLstm, AwdLstmSpec
from branchfit.nn.encoders.base import Encoder

EncoderSpec = AwdLstmSpec

ENCODERS: dict[str, Callable[[Any, int], Encoder]] = {"awd_lstm": AwdLstm}


def build_encoder(spec: EncoderSpec, vocab_size: int) -> Encoder:
    return ENCODERS[spec.kind](spec, vocab_size)
