import pickle
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from support.fastai_files import MARKERS, LanguageModel, needs_spacy, sentencepiece, words, write
from support.runs import SHORT_LM, metrics, train

import branchfit
from branchfit.nn.encoders.base import LayerSelection
from branchfit.store.encoder import find_encoder
from branchfit.store.fastai.pickles import read_vocabulary, read_weights

TEXT = "The service was GREAT, and the price was too."


@pytest.fixture
def imported(branchfit_cli, tmp_path):
    def run(files, *options, source="."):
        code, out, messages = branchfit_cli(
            "import-fastai", write(tmp_path / "in", files) / source, tmp_path / "out", *options
        )
        assert (code, out) == (0, ""), messages
        return find_encoder(tmp_path / "out")

    return run


@pytest.fixture
def refusal(branchfit_cli, tmp_path):
    def run(files, *options, source="."):
        code, _, messages = branchfit_cli(
            "import-fastai", write(tmp_path / "in", files) / source, tmp_path / "out", *options
        )
        assert code == 1
        assert not (tmp_path / "out").exists()
        assert messages.splitlines()[-1].startswith("error: ")
        return messages.splitlines()[-1]

    return run


def subword_files(folder=""):
    """A version 2 model, whose list has the pieces in an order of its own."""
    spm, pieces = sentencepiece()
    vocabulary = [*MARKERS["v2"], *reversed(pieces)]
    model = LanguageModel(len(vocabulary), seed=len(folder) + ("bwd" in folder))
    return model, {f"{folder}model.pth": model.weights(), f"{folder}vocab.pkl": vocabulary, "spm/spm.model": spm}


def assert_same_states(saved, model, backward=False):
    ids = torch.from_numpy(saved.tokenizer.encode([(TEXT,)])[0]).long()
    order = [0, *range(len(ids) - 1, 0, -1)] if backward else list(range(len(ids)))
    with torch.no_grad():
        (states,) = saved.load()(
            ids[None], torch.ones(1, len(ids), dtype=torch.bool), LayerSelection((len(model.lstms) - 1,))
        )
    torch.testing.assert_close(states[0], model.states(ids[order])[order], atol=1e-5, rtol=0)


@needs_spacy
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_language_model_with_words(imported, version):
    model = LanguageModel(len(words()))
    saved = imported({"lstm_fwd.pth": {"model": model.weights(), "opt": {}}, "itos_wt103.pkl": words(version)})
    assert_same_states(saved, model)
    assert torch.equal(saved.load_decoder()["bias"], model.bias)
    assert (saved.tokenizer.version, saved.tokenizer.vocabulary) == (version, words(version))
    expected = [words(version).index(word) for word in ("xxbos", "xxmaj", "the", "xxunk")]
    assert saved.tokenizer.encode([("The zeugma",)])[0].tolist() == expected


@needs_spacy
def test_the_options_name_what_the_files_do_not(imported, tmp_path):
    model = LanguageModel(len(words()))
    options = "--vocab", tmp_path / "in/lists/b.pkl", "--rules", "v1", "--language", "xx", "--direction", "backward"
    saved = imported({"a.pth": model.weights(), "lists/b.pkl": words("v2")}, *options)
    assert (saved.tokenizer.version, saved.tokenizer.language) == ("v1", "xx")
    assert_same_states(saved, model, backward=True)


@pytest.mark.parametrize("prefix", ["", "0.module."], ids=["encoder", "classifier"])
@pytest.mark.parametrize("widths", [(8, 8), (8, 10, 10, 10, 8)])
def test_an_encoder_of_any_depth_comes_with_no_decoder(imported, prefix, widths):
    _, files = subword_files()
    model = LanguageModel(len(files["vocab.pkl"]), widths=widths)
    saved = imported(files | {"model.pth": model.encoder_weights(prefix)})
    assert_same_states(saved, model)
    assert saved.load_decoder() is None


def test_an_untied_decoder_is_left_out(imported):
    model, files = subword_files()
    assert (
        imported(files | {"model.pth": model.weights() | {"1.decoder.weight": -model.embedding}}).load_decoder() is None
    )


@pytest.mark.parametrize(
    ("source", "options", "backward"),
    [(".", (), False), (".", ("--direction", "backward"), True), ("bwd", (), True), ("bwd/model.pth", (), True)],
)
def test_a_folder_with_both_directions(imported, source, options, backward):
    (forward_model, forward_files), (backward_model, backward_files) = subword_files("fwd/"), subword_files("bwd/")
    others = {"fwd/encoder.pth": forward_model.encoder_weights(), "fwd/._model.pth": b"", "fwd/counter.pkl": {}}
    saved = imported(forward_files | backward_files | others, *options, source=source)
    assert_same_states(saved, backward_model if backward else forward_model, backward)
    assert saved.tokenizer.vocabulary == forward_files["fwd/vocab.pkl"]


@pytest.mark.parametrize(
    ("folder", "options"), [("wiki_bwd/models/", ()), ("models/", ("--direction", "backward"))], ids=["named", "told"]
)
def test_a_backward_model_in_fastais_own_folder(imported, tmp_path, folder, options):
    model, files = subword_files(folder)
    assert_same_states(imported(files, *options, "--spm", tmp_path / "in/spm/spm.model"), model, backward=True)


def test_version_1_needs_no_list_beside_its_sentencepiece_model(imported):
    spm, pieces = sentencepiece("v1")
    saved = imported({"models/lm.pth": LanguageModel(len(pieces)).weights(), "tmp/spm.model": spm})
    assert (saved.tokenizer.version, saved.tokenizer.vocabulary) == ("v1", pieces)


def test_an_old_half_precision_file_with_its_optimiser(tmp_path):
    weights = {name: tensor.half() for name, tensor in LanguageModel(5).weights().items()}
    optimiser = {"param_groups": [{"lr": np.float64(0.1), "betas": np.array([0.9, 0.99])}]}
    torch.save({"model": weights, "opt": optimiser}, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    read = read_weights(tmp_path / "old.pth")
    torch.testing.assert_close(read, {name: tensor.float() for name, tensor in weights.items()}, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("module", "name", "state"),
    [
        ("fastcore.foundation", "L", {"items": ["a", "b", "c"]}),
        ("fastcore.foundation", "L", {"items": [["a", "b", "c"], ["neg", "pos"]]}),
        ("fastai.text.transform", "Vocab", {"itos": ["a", "b", "c"]}),
    ],
)
def test_fastais_own_containers_are_read_without_fastai(tmp_path, monkeypatch, module, name, state):
    container = type(name, (), {"__module__": module})
    value = container()
    value.__dict__ = state
    with monkeypatch.context() as patch:
        for each in (module.partition(".")[0], module):
            patch.setitem(sys.modules, each, types.SimpleNamespace(**{name: container}))
        write(tmp_path, {"vocab.pkl": value})
    assert read_vocabulary(tmp_path / "vocab.pkl") == ["a", "b", "c"]


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", ["model.pth", "vocab.pkl"])
def test_nothing_in_a_pickle_is_run(refusal, tmp_path, name):
    code = MakesAFile(tmp_path / "made")
    assert "no code in it is run" in refusal(subword_files()[1] | {name: code})
    assert not code.path.exists()
    pickle.loads(pickle.dumps(code))
    assert code.path.exists()


@pytest.mark.parametrize(
    ("key", "named"),
    [
        ("0.rnns.0.layers.0.linear.weight_raw", "a QRNN"),
        ("0.rnns.0.linear.weight_raw", "a QRNN"),
        ("0.layers.0.mhra.attention.weight", "a transformer"),
        ("0.rnns.0.module.weight_ih_l0_reverse", "bidir=True"),
        ("0.rnns.0.module.weight_hh_l0_raw", "fastai 0.7"),
        ("fc.weight", "not a whole AWD_LSTM"),
    ],
)
def test_other_architectures_are_refused_by_name(refusal, key, named):
    assert named in refusal({"model.pth": {"0.encoder.weight": torch.zeros(4, 4), key: torch.zeros(4, 4)}})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda files: files.pop("model.pth"), "no .pth file is at"),
        (lambda files: files.update({"other.pth": files["model.pth"]}), "give one as SOURCE"),
        (lambda files: files.update({"model.pth": b"PK\x03\x04"}), "model.pth is damaged"),
        (lambda files: files["model.pth"].pop("0.rnns.1.module.bias_ih_l0"), "not a whole AWD_LSTM"),
        (lambda files: files["model.pth"].pop("0.rnns.2.weight_hh_l0_raw"), "not a whole AWD_LSTM"),
        (lambda files: files["vocab.pkl"].pop(), "has 208 tokens and the weights have 209"),
        (lambda files: files.update({"vocab.pkl": pickle.dumps(files["vocab.pkl"])[:99]}), "not a plain list"),
        (lambda files: files.update({"vocab.pkl": {"a": 1}}), "not a plain list"),
        (lambda files: files.update({"vocab.pkl": ["_unk_", "_pad_", "the"]}), "give --rules v1 or --rules v2"),
        (lambda files: files.pop("vocab.pkl"), "numbers the pieces"),
        (lambda files: (files.pop("vocab.pkl"), files.pop("spm/spm.model")), "no vocabulary is beside"),
        (lambda files: files.pop("spm/spm.model"), "with --spm"),
        (lambda files: files.update({"spm/spm.model": b""}), "not a SentencePiece model"),
        (lambda files: files.update({"spm/spm.model": sentencepiece(size=120)[0]}), "does not list the pieces of"),
    ],
)
def test_a_mistake_gets_its_cause(refusal, change, cause):
    _, files = subword_files()
    change(files)
    assert cause in refusal(files)


def test_a_forward_model_is_not_taken_for_a_missing_backward_one(refusal):
    assert "no backward model is in" in refusal(subword_files("fwd/")[1], "--direction", "backward")


def test_an_existing_folder_is_left_alone(branchfit_cli, tmp_path):
    source = write(tmp_path, subword_files()[1])
    before = sorted(source.rglob("*"))
    code, _, messages = branchfit_cli("import-fastai", source, source)
    assert (code, "already exists" in messages, sorted(source.rglob("*"))) == (1, True, before)


def test_an_imported_backward_model_is_fine_tuned_and_then_classifies_and_explains(imported, tmp_path):
    imported(subword_files("bwd/")[1])
    tuned = train(tmp_path / "tuned", "stage=finetune", f"pretrained={tmp_path / 'out'}", *SHORT_LM)
    assert metrics(tuned)["validation/perplexity"] < metrics(tuned)["validation/perplexity_before"]
    assert find_encoder(tuned).manifest.encoder.direction == "backward"
    model = branchfit.load(
        train(tmp_path / "classifier", f"pretrained={tuned}", "data.sample=60", "data.test_sample=20")
    )
    assert model.predict([TEXT])[0] in model.labels
    covered = "".join(TEXT[token.start : token.end] for token in model.explain(TEXT).tokens if token.end)
    assert covered.replace(" ", "") == TEXT.replace(" ", "")


@needs_spacy
def test_fine_tuning_can_give_a_word_model_the_domains_words(imported, tmp_path):
    old = imported({"lm.pth": LanguageModel(len(words())).weights(), "vocab.pkl": words()})
    settings = "stage=finetune", f"pretrained={tmp_path / 'out'}", "tokenizer.vocab_size=400", "schedule.lr=1e-9"
    new = find_encoder(train(tmp_path / "tuned", *settings, *SHORT_LM))
    assert (new.tokenizer.kind, len(new.tokenizer.vocabulary)) == ("fastai_words", 400)
    rows = [saved.load().embedding[saved.tokenizer.vocabulary.index("the")] for saved in (old, new)]
    torch.testing.assert_close(*rows, atol=1e-4, rtol=0)
