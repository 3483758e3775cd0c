"""A vocabulary that lacks emoji reads their names, in new models alone."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.encoder_zoo import pretrained, saved
from support.exported import HUB_MODEL
from support.runs import train, write_csv
from support.tickets import tickets

import branchfit
from branchfit.store.encoder import find_encoder
from branchfit.text import emoji
from branchfit.text.hub import HubTokenizer
from branchfit_runtime.emoji import with_names

NAMES = emoji.emoji_names()
PARTS = ["😍", "👍", "🏽", "\u200d", "\ufe0f", "🇵", "🇱", "❤", "1", "\u20e3", "good", " ", "!", "\n", "é", "好"]
texts = st.lists(st.sampled_from(PARTS), max_size=12).map("".join)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return saved(pretrained(tmp_path_factory, "headless")).tokenizer


@pytest.mark.parametrize(
    ("text", "read_as"),
    [
        ("good🔥food", "good fire food"),
        ("🔥🔥!", "fire fire!"),
        ("👍🏿", "thumbs up sign"),
        ("❤\ufe0f", "red heart"),
        ("👩🏽\u200d🚀", "woman rocket"),
        ("🇵🇱🇳🇴", "flag pl flag no"),
        ("🏴\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f", "waving black flag"),
        ("1\ufe0f\u20e3 star", "1 star"),
        ("🩷", "pink heart"),
    ],
)
def test_an_emoji_is_read_as_its_name(tokenizer, text, read_as):
    found, wanted = tokenizer.encode([(text,), (read_as,)])
    assert found.tolist() == wanted.tolist()


def test_the_first_token_of_a_name_stands_on_the_whole_emoji(tokenizer):
    document = ("the👩🏽\u200d🚀film 🔥", "🇵🇱 and")
    shown = [document[field][start:end] for field, start, end in tokenizer.spans(document) if start != end]
    assert shown == ["the", "👩🏽\u200d🚀", "film", "🔥", "🇵🇱", "and"]


@given(text=texts)
def test_spans_match_the_ids_and_run_through_the_text_in_order(tokenizer, text):
    spans = tokenizer.spans((text,))
    assert len(spans) == len(tokenizer.encode([(text,)])[0])
    edges = [edge for span in spans if span.start is not None for edge in (span.start, span.end)]
    assert edges == sorted(edges) and all(0 <= edge <= len(text) for edge in edges)


def test_a_flood_of_emoji_is_not_multiplied():
    assert len(with_names("😍" * 100_000, NAMES).text) < 150_000


def test_a_vocabulary_of_bytes_needs_no_names(tmp_path_factory):
    assert not saved(pretrained(tmp_path_factory, "causal")).tokenizer.names_emoji


@pytest.fixture(scope="module")
def moods(tmp_path_factory):
    """A model of texts in which only an emoji tells the class."""
    folder = tmp_path_factory.mktemp("moods")
    rows = [(text + "😍🤮"[row % 2], ("pos", "neg")[row % 2]) for row, (text, _) in enumerate(tickets(60))]
    data = write_csv(folder / "rows.csv", rows)
    encoder = pretrained(tmp_path_factory, "headless")
    settings = ["trainer.max_steps=150", "head=hybrid", "data.folds=null", "baselines=[]"]
    return train(folder / "run", f"pretrained={encoder}", f"data.train={data}", *settings)


def test_a_new_model_learns_from_emoji(moods):
    """Exporting is slow, so an export's emoji are checked beside its int8 weights, in test_export.py."""
    model = branchfit.load(moods, precision="fp32")
    assert model.predict(["😍😍😍", "🤮🤮🤮", "the film😍", "the film🤮"]) == ["pos", "neg", "pos", "neg"]
    assert [word.text for word in model.explain("the film🤮").words] == ["the", "film", "🤮"]


def test_naming_leaves_a_fetched_encoders_files_as_they_were(moods):
    folder = moods / "model/encoder"
    assert b"emoji" not in (folder / "frame.json").read_bytes()
    assert find_encoder(moods).tokenizer.names_emoji
    assert find_encoder(moods).tokenizer.fingerprint == HubTokenizer.load(folder).fingerprint


def test_a_stored_head_keeps_its_predictions_beside_a_new_one(tmp_path):
    data = write_csv(tmp_path / "rows.csv", tickets(30), ("text", "topic"))
    shutil.copytree(HUB_MODEL / "encoder", tmp_path / "encoder")
    run = train(tmp_path / "run", f"pretrained={tmp_path / 'encoder'}", f"data.train={data}", "data.label=topic")
    assert find_encoder(run).tokenizer.names_emoji
    shutil.copy(HUB_MODEL / "heads/label.safetensors", run / "model/heads")
    for folder in (HUB_MODEL, run):
        with pytest.warns(UserWarning, match="cannot read 2 of 2 texts"):
            probabilities = branchfit.load(folder, "label", precision="fp32").predict_proba(["😍", "🤮"])
        np.testing.assert_allclose(probabilities[0], probabilities[1], atol=1e-6)
