"""Run by the real fastai: build and save language models, and record their tokens and states.

    python fastai_reference.py v1|v2 FOLDER

FOLDER holds texts.json. Each model gets a subfolder, with fastai's own files and expected.pt.
"""

import json
import pickle
import sys
import types
from pathlib import Path

import pandas as pd
import torch

SMALL = {"emb_sz": 24, "n_hid": 40}
# A full-sized model is slow, so it reads only the first few reviews.
FULL_SIZE_REVIEWS = 4


def record(folder, learner, ids, tokens, backward=False, last=lambda outputs: outputs):
    encoder, states = learner.model[0].eval(), []
    with torch.no_grad():
        for review in ids if encoder.emb_sz == SMALL["emb_sz"] else ids[:FULL_SIZE_REVIEWS]:
            # A backward model reads from the marker that, in its training stream, ends the document before.
            order = [0, *range(len(review) - 1, 0, -1)] if backward else list(range(len(review)))
            encoder.reset()
            states.append(last(encoder(torch.tensor(review)[None, order]))[0, order])
    torch.save({"ids": ids, "tokens": tokens, "states": states}, folder / "expected.pt")


def strengthen(model):
    """Fresh weights give states so near zero that a wrong import could pass."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight *= 10 if "encoder" in name else 3 if "weight_ih" in name else 1


def version_2(root, reviews, awkward):
    from fastai.text import all as fastai

    frame = pd.DataFrame({"text": reviews})
    for name, sizes in {"words": {}, "words_bwd": SMALL, "words_small": SMALL, "pieces": SMALL}.items():
        folder, backward = root / name, name.endswith("bwd")
        folder.mkdir()
        if name == "pieces":
            splitter = fastai.SentencePieceTokenizer(vocab_sz=1000, cache_dir=folder / "spm")
        elif name == "words":
            splitter = fastai.WordTokenizer()
        block = fastai.TextBlock.from_df("text", is_lm=True, tok=splitter, backwards=backward, seq_len=8, n_workers=0)
        data = fastai.DataBlock(blocks=block, get_x=fastai.ColReader("text"), splitter=fastai.IndexSplitter([0]))
        loaders = data.dataloaders(frame, bs=2, seq_len=8, num_workers=0)
        config = fastai.awd_lstm_lm_config | sizes
        learner = fastai.language_model_learner(loaders, fastai.AWD_LSTM, config=config, pretrained=False, path=folder)
        with learner.no_bar(), learner.no_logging():
            learner.fit_one_cycle(1, 1e-2, cbs=fastai.ShortEpochCallback(2.5 / len(loaders.train)))
        strengthen(learner.model)
        learner.save("lm")
        learner.save_encoder("encoder")
        fastai.save_pickle(folder / "models/vocab.pkl", loaders.vocab)

        def split(rows, splitter=splitter):
            table = pd.DataFrame(rows)
            done, _ = fastai.tokenize_df(table, list(table.columns), n_workers=0, tok=splitter)
            return [list(tokens) for tokens in done["text"]]

        ids = [loaders.numericalize(tokens).tolist() for tokens in split(reviews)]
        record(folder, learner, ids, [tokens for rows in awkward for tokens in split(rows)], backward)


def version_1(root, reviews, awkward):
    import spacy

    # Version 1 is older than today's setuptools, spaCy and SentencePiece. No patch touches its rules or its model.
    sys.path.insert(0, str(Path(sys.prefix) / "fastai1"))
    sys.modules["pkg_resources"] = types.SimpleNamespace(require=lambda _: None)
    spacy.blank = lambda language, disable, blank=spacy.blank: blank(language)
    from fastai import text as fastai
    from fastai.text.data import _join_texts, apply_rules, train_sentencepiece
    from sentencepiece import SentencePieceProcessor

    sys.modules["fastai.text.data"].quotemark = ""
    for name in ("words_small", "pieces"):
        folder = root / name
        (folder / "models").mkdir(parents=True)

        def joined(rows):
            return list(_join_texts(rows, mark_fields=isinstance(rows[0], list)))

        if name == "pieces":
            train_sentencepiece([apply_rules(text) for text in joined(reviews)], folder, vocab_sz=1000)
            processor = fastai.SPProcessor.load(folder)
            pieces = SentencePieceProcessor(str(processor.sp_model))

            def numbers(rows, processor=processor):
                return [ids.tolist() for ids in processor._encode_batch([apply_rules(text) for text in joined(rows)])]

            vocabulary = fastai.Vocab(pieces.id_to_piece(list(range(len(pieces)))))
            ids = numbers(reviews)
            tokens = [vocabulary.textify(row, sep=None) for rows in awkward for row in numbers(rows)]
        else:
            split = fastai.Tokenizer(n_cpus=1).process_all
            words = split(joined(reviews))
            vocabulary = fastai.Vocab.create(words, max_vocab=60000, min_freq=3)
            with (folder / "models/itos.pkl").open("wb") as file:
                pickle.dump(vocabulary.itos, file)
            ids = [vocabulary.numericalize(review) for review in words]
            tokens = [row for rows in awkward for row in split(joined(rows))]
        model = fastai.get_language_model(fastai.AWD_LSTM, len(vocabulary.itos), fastai.awd_lstm_lm_config | SMALL)
        strengthen(model)
        # A pass in training mode leaves the dropped-out copy of each recurrent matrix, as published files have.
        model.reset()
        model.train()(torch.tensor([ids[0]]))
        torch.save({"model": model.state_dict(), "opt": {}}, folder / "models/lm.pth")
        torch.save(model[0].state_dict(), folder / "models/encoder.pth")
        record(folder, types.SimpleNamespace(model=model), ids, tokens, last=lambda outputs: outputs[0][-1])


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    version, root = sys.argv[1], Path(sys.argv[2])
    {"v1": version_1, "v2": version_2}[version](root, **json.loads((root / "texts.json").read_text()))
