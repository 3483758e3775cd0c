"""Random heads and transformers with every part that trained ones have."""

import dataclasses

import torch

from branchfit.data.batches import padded
from branchfit.nn.adapter import Adapter, AdapterLayout
from branchfit.nn.terms import ngram_keys
from branchfit.store.encoder import save_encoder
from branchfit.store.head import save_head
from support.deployed import TEXTS, open_model
from support.encoder_zoo import pretrained, saved


def enrich(path, ngrams=None, adapter=False, int8=False, **task):
    """Give a random head linear terms with some of the texts' n-grams, an adapter, or settings of its task."""
    model = open_model(path.parents[1])
    head = model.load_head(path)
    readout, changes = head.readout, {"task": head.description.task.model_copy(update=task), "int8": int8}
    if ngrams is not None:
        keys = ngram_keys(*padded(model.tokenizer.encode([(text,) for text in TEXTS]), "cpu")).unique()[1:]
        keys, width = keys[torch.randperm(len(keys))[:ngrams]].sort().values, readout.join.width
        terms = {
            "attention_weight": torch.tensor(0.7),
            "centre": torch.randn(width) / 10,
            "mean_weight": torch.randn(width, readout.outputs),
            "keys": keys,
            # A correction's n-grams have an IDF of 0.
            "idf": (1 + torch.rand(ngrams)) * (torch.arange(ngrams) % 10 > 0),
            "ngram_weight": torch.randn(ngrams, readout.outputs) / 3,
            "bias": torch.randn(readout.outputs),
        }
        readout.add_terms().load_state_dict(terms)
    if adapter:
        changes["adapter"] = AdapterLayout(rank=2, targets=model.encoder.adapter_targets(readout.selection))
        readout.read_through(Adapter(changes["adapter"]))
        for weight in readout.selection.adapter.up:
            weight.data.normal_()
    save_head(path, dataclasses.replace(head, description=head.description.model_copy(update=changes)))


def random_transformer(folder, tmp_path_factory, name):
    """With a prefix, and with biases and gains, which a new model has at 0 and 1."""
    source = saved(pretrained(tmp_path_factory, name), "tokenizer.prefix=the film: ")
    encoder = source.load()
    torch.manual_seed(0)
    for weight in encoder.parameters():
        if weight.ndim == 1:
            weight.data += torch.randn_like(weight) / 5
    save_encoder(folder / "encoder", encoder, source.tokenizer, name, None)
    return folder
