"""Tokenizers, from text to ids and offsets, and the table of their kinds."""

from branchfit.text.fastai import FastaiSentencePiece, FastaiWords
from branchfit.text.hub import HubTokenizer
from branchfit.text.sentencepiece import SentencePieceTokenizer
from branchfit.text.tokenizer import Tokenizer

TOKENIZERS: dict[str, type[Tokenizer]] = {
    "sentencepiece": SentencePieceTokenizer,
    "fastai_words": FastaiWords,
    "fastai_sentencepiece": FastaiSentencePiece,
    "hub": HubTokenizer,
}
