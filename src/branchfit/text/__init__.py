"""Tokenizers, from text to ids and offsets, and the table of their kinds."""

from branchfit.text.sentencepiece import SentencePieceTokenizer
from branchfit.text.tokenizer import Tokenizer

TOKENIZERS: dict[str, type[Tokenizer]] = {
    "sentencepiece": SentencePieceTokenizer,
}
