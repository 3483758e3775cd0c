"""Files in fastai's layout, built from plain torch modules."""

import importlib.util
import io
import pickle
from collections import Counter
from functools import cache
from itertools import pairwise

import pytest
import torch
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from torch import nn

from support.runs import sample_rows

needs_spacy = pytest.mark.skipif(not importlib.util.find_spec("spacy"), reason="the fastai extra is not installed")

MARKERS = {
    "v1": ["xxunk", "xxpad", "xxbos", "xxeos", "xxfld", "xxmaj", "xxup", "xxrep", "xxwrep"],
    "v2": ["xxunk", "xxpad", "xxbos", "xxeos", "xxfld", "xxrep", "xxwrep", "xxup", "xxmaj"],
}


def words(version="v2"):
    counts = Counter(word for text, _ in sample_rows() for word in text.lower().split() if word.isalpha())
    return [*MARKERS[version], *(word for word, _ in counts.most_common(100)), "xxfake", "xxfake"]


@cache
def sentencepiece(version="v2", size=200):
    """The model's bytes, and its pieces."""
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=(text.lower() for text, _ in sample_rows()[:200]),
        model_writer=model,
        vocab_size=size,
        user_defined_symbols=[f"▁{marker}" for marker in MARKERS[version]],
        unk_id=9,
        bos_id=-1,
        eos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue(), SentencePieceProcessor(model_proto=model.getvalue()).id_to_piece(list(range(size)))


class LanguageModel:
    def __init__(self, size, seed=0, widths=(8, 12, 12, 8)):
        torch.manual_seed(seed)
        self.embedding, self.bias = torch.randn(size, widths[0]), torch.randn(size)
        self.lstms = [nn.LSTM(inputs, width) for inputs, width in pairwise(widths)]

    def encoder_weights(self, prefix=""):
        weights = {"encoder.weight": self.embedding, "encoder_dp.emb.weight": self.embedding}
        for index, lstm in enumerate(self.lstms):
            weights |= {f"rnns.{index}.module.{name}": weight for name, weight in lstm.state_dict().items()}
            raw = weights[f"rnns.{index}.weight_hh_l0_raw"] = lstm.weight_hh_l0.detach()
            weights[f"rnns.{index}.module.weight_hh_l0"] = nn.functional.dropout(raw)
        return {prefix + name: weight for name, weight in weights.items()}

    def weights(self):
        return self.encoder_weights("0.") | {"1.decoder.weight": self.embedding, "1.decoder.bias": self.bias}

    @torch.no_grad()
    def states(self, ids):
        states = self.embedding[ids]
        for lstm in self.lstms:
            states, _ = lstm(states)
        return states


def write(folder, files):
    """Each value as its name's extension implies."""
    for name, value in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(value, bytes):
            path.write_bytes(value)
        elif path.suffix == ".pth":
            torch.save(value, path)
        else:
            path.write_bytes(pickle.dumps(value))
    return folder
