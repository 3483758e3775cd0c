"""Texts of made-up words, and a search for those words in all that a stand-in received."""

import base64
import binascii
import random
import re
from itertools import pairwise

import numpy as np
import safetensors
import safetensors.numpy

from branchfit.nn.terms import extended

_draw = random.Random(0)
WORDS = sorted({"".join(_draw.choice("bdfgkmptvz") + _draw.choice("aeiou") for _ in range(4)) for _ in range(40)})
"""No label, setting, program or public vocabulary holds one."""


def made_up_rows(count, seed=0):
    """Each class favours half of the words, and some texts are the other class's, so that a model makes mistakes."""
    draw = random.Random(seed)
    rows = []
    for index in range(count):
        half = index % 2 if draw.random() < 0.85 else 1 - index % 2
        words = [*draw.sample(WORDS[half::2], 4), *draw.sample(WORDS, 2)]
        rows.append((" ".join(words), ("neg", "pos")[index % 2]))
    return rows


def words_in(bodies, tokenizer):
    """Those that stand in the bodies, plainly or in base64, and those that the n-gram keys of their tensors spell."""
    contents = [content for body in bodies for content in _decoded(body)]
    joined = b"\n".join(contents).lower()
    plain = {word for word in WORDS if word.encode() in joined}
    pairs = _token_pairs([keys for content in contents for keys in _whole_numbers(content)], len(tokenizer.vocabulary))
    return plain | {word for word in WORDS if _pairs_of(word, tokenizer) <= pairs}


def _decoded(body):
    yield body
    for run in re.findall(rb"[A-Za-z0-9+/]{24,}={0,2}", body):
        try:
            yield base64.b64decode(run)
        except binascii.Error:
            continue


def _whole_numbers(content):
    """Every tensor of integers in a safetensors file, whatever its name. The file may follow the request's path."""
    for start in {0, content.find(b"\n") + 1}:
        try:
            tensors = safetensors.numpy.load(content[start:])
        except safetensors.SafetensorError:
            continue
        yield from (tensor.ravel() for tensor in tensors.values() if tensor.dtype.kind == "i")


def _token_pairs(tensors, vocab_size):
    """Reverse the hashes, by trying every pair of tokens."""
    if not tensors:
        return set()
    ids = np.arange(vocab_size, dtype=np.int64)
    keys = np.concatenate(tensors)
    hashes = extended(extended(np.zeros_like(ids), ids)[None], ids[:, None])
    return set(map(tuple, np.argwhere(np.isin(hashes, keys)).tolist()))


def _pairs_of(word, tokenizer):
    [ids] = tokenizer.encode([(word,)])
    tokens = [token for token, span in zip(ids.tolist(), tokenizer.spans((word,)), strict=True) if span.end]
    assert len(tokens) > 2, "a tokenizer that knows the word would make this search find it anywhere"
    return set(pairwise(tokens))
