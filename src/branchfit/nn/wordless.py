"""A head without its n-grams, which are words of its training text."""

from branchfit.nn.readout import Readout


def has_ngrams(readout: Readout) -> bool:
    return readout.terms is not None and len(readout.terms.keys) > 0


def without_ngrams(readout: Readout) -> Readout:
    """A copy, which shares the adapter."""
    copy = readout.grown(readout.outputs)
    terms = copy.add_terms()
    terms.keys = terms.keys[:0]
    terms.idf = terms.idf[:0]
    terms.ngram_weight = terms.ngram_weight[:0]
    return copy
