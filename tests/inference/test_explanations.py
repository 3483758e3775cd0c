import json
import re
import shutil
import unicodedata
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from support.runs import TEST, sample_rows, train, write_csv

import branchfit
from branchfit.features.compute import Compute
from branchfit.inference.model import Model
from branchfit.inference.page.colours import STEPS, hue

TEXTS = [*(text for text, _ in sample_rows(TEST)[:6]), "", " ", "映画 🎬", "  ﬁne\r\nfilm ", "so very long " * 200]
MARKUP = '</div><script>document.title="run"</script><img src=x onerror=alert(1)> $x^$ [bold] &amp;'
LABELS = ["plain", "<b>bold</b>", "$5 or $6", "עברית", "日本語", "[red]\x1b[31m\x9b"]


@pytest.fixture(scope="module")
def six_classes(tmp_path_factory, tiny_lm):
    """It reads two fields."""
    folder = tmp_path_factory.mktemp("six")
    rows = [(text[:20], text[20:80], LABELS[len(text) % 6]) for text, _ in sample_rows()[:120]]
    data = write_csv(folder / "rows.csv", rows, ("subject", "body", "label"))
    return train(
        folder / "run", f"pretrained={tiny_lm}", f"data.train={data}", "data.text=[subject,body]", "data.folds=null"
    )


@pytest.fixture(scope="module")
def model(tiny_classifier):
    return branchfit.load(tiny_classifier, precision="fp32")


def opened(run):
    model = Model(run, Compute.choose("cpu", "fp32"))
    heads = model.load_heads()
    return model, heads, [(text,) * len(heads["label"].description.text) for text in TEXTS]


def contributions(explanation):
    return np.array([list(token.contributions.values()) for token in explanation.tokens])


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(("run", "classes"), [("tiny_classifier", 2), ("six_classes", 6)])
def test_contributions_and_bias_add_up_to_the_logits_that_predict(request, run, classes):
    model, heads, documents = opened(request.getfixturevalue(run))
    predicted = model.logits(documents, heads)["label"]
    assert predicted.shape[1] == classes and predicted.std(0).min() > 0.01
    for explanation, logits in zip(model.explain(documents, heads)["label"], predicted, strict=True):
        shares, bias = contributions(explanation), np.array(list(explanation.bias.values()))
        np.testing.assert_allclose(list(explanation.logits.values()), logits - logits.mean(), atol=1e-4)
        np.testing.assert_allclose(shares.sum(0) + bias, list(explanation.logits.values()), atol=1e-4)
        np.testing.assert_allclose([*shares.sum(1), bias.sum()], 0, atol=1e-5)
        assert sum(token.weight for token in explanation.tokens) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("run", ["tiny_classifier", "six_classes"])
def test_a_constant_added_to_agg_and_to_the_mean_changes_no_contribution(request, run):
    model, heads, documents = opened(request.getfixturevalue(run))

    def explained():
        return np.concatenate(list(map(contributions, model.explain(documents, heads)["label"])))

    head, before = heads["label"].readout.head, explained()
    constant = torch.linspace(-1, 2, head.norm.num_features)
    head.agg.register_forward_hook(lambda module, inputs, output: output + constant)
    assert np.abs(explained() - before).max() > 0.01
    head.norm.running_mean += constant
    np.testing.assert_allclose(explained(), before, atol=1e-4)


def test_an_explanation_does_not_depend_on_its_batch(tiny_classifier, model):
    shared, heads, documents = opened(tiny_classifier)
    for text, together in zip(TEXTS, shared.explain(documents, heads)["label"], strict=True):
        assert together.text == {"text": text}
        np.testing.assert_allclose(contributions(model.explain(text)), contributions(together), atol=1e-4)


def test_tokens_point_into_their_own_fields(six_classes):
    text = {"subject": "Zażółć ﬁlm", "body": "good 🎬 story"}
    tokens = branchfit.load(six_classes).explain(text).tokens
    assert [(token.field, token.end) for token in tokens if token.start is None] == [("subject", None), ("body", None)]
    for field, written in text.items():
        own = [token for token in tokens if token.field == field and token.start is not None]
        assert "".join(written[token.start : token.end] for token in own) == written
        assert "".join(token.text for token in own) == written


@pytest.mark.parametrize(("head", "rows"), [("head=self_attention head.rows=3", 3), ("head=concat", 0)])
def test_a_head_that_cannot_be_split_shows_weights_and_says_so(tmp_path, tiny_lm, branchfit_cli, head, rows):
    run = train(
        tmp_path, f"pretrained={tiny_lm}", "data.sample=40", "data.folds=null", "data.test_sample=5", *head.split()
    )
    model, heads, documents = opened(run)
    for explanation in model.explain(documents, heads)["label"]:
        assert (explanation.exact, explanation.bias, explanation.tokens[0].contributions) == (False, None, None)
        weights = np.array([[token.weight, *(token.rows or [])] for token in explanation.tokens])
        np.testing.assert_allclose(weights.sum(0), np.ones(1 + rows), atol=1e-4)
    for shown in (branchfit_cli("explain", run, "a film")[1], Page(explanation.to_html()).text):
        assert "cannot be split exactly" in " ".join(shown.split())
        assert len(re.findall(r"row \d", shown)) == rows


@pytest.mark.parametrize(
    ("task", "cells"), [("multi_label", ["a", "a,b", "", "c"]), ("regression", [100, 130, 150, 180])]
)
def test_other_tasks_add_up_without_centring(tmp_path, tiny_lm, branchfit_cli, task, cells):
    data = write_csv(tmp_path / "rows.csv", [(text, cells[len(text) % 4]) for text, _ in sample_rows()[:60]])
    run = train(tmp_path / "run", f"pretrained={tiny_lm}", f"data.train={data}", f"task={task}", "data.folds=null")
    model, heads, documents = opened(run)
    predicted = model.logits(documents, heads)["label"]
    for explanation, logits in zip(model.explain(documents, heads)["label"], predicted, strict=True):
        summed = contributions(explanation).sum(0) + list(explanation.bias.values())
        np.testing.assert_allclose([summed, list(explanation.logits.values())], [logits, logits], atol=1e-4)
    assert "raises or lowers" in branchfit_cli("explain", run, "a film")[1]


def test_json_is_what_python_gives(tiny_classifier, model, branchfit_cli):
    code, out, _ = branchfit_cli("explain", tiny_classifier, TEXTS[0], "--json", "--precision", "fp32")
    printed, explanation = json.loads(out), model.explain(TEXTS[0])
    assert code == 0 and printed == explanation.to_dict()
    assert (printed["logits"], printed["bias"]) == (explanation.logits, explanation.bias)
    assert printed["tokens"][3]["contributions"] == explanation.tokens[3].contributions
    assert printed["prediction"]["label"] == model.predict(TEXTS[:1])[0]


def test_a_text_comes_from_standard_input(tmp_path, monkeypatch, tiny_classifier, branchfit_cli):
    (tmp_path / "text").write_bytes("\ufeffzły\r\nfilm\r\n".encode())
    with (tmp_path / "text").open() as stream:
        monkeypatch.setattr("sys.stdin", stream)
        assert json.loads(branchfit_cli("explain", tiny_classifier, "-", "--json")[1])["text"]["text"] == "zły\r\nfilm"


@pytest.mark.parametrize("options", [["--json"], ["--label", LABELS[-1]]])
def test_control_characters_do_nothing_to_a_terminal(six_classes, branchfit_cli, options):
    code, out, _ = branchfit_cli("explain", six_classes, "\x1b]0;title\x07\x9b2J\r\x7f", "[bold]a\bb :cat:", *options)
    assert code == 0 and "[bold]a" in out and ":cat:" in out and "[red]" in out
    assert {character for character in out if unicodedata.category(character) == "Cc"} == {"\n"}


def test_a_terminal_gets_colours(monkeypatch, tiny_classifier, model, branchfit_cli):
    monkeypatch.delenv("NO_COLOR", raising=False)
    for name, value in {"FORCE_COLOR": "1", "COLORTERM": "truecolor", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    out = branchfit_cli("explain", tiny_classifier, "a dull and lovely film", "--precision", "fp32")[1]
    explanation = model.explain("a dull and lovely film")
    label = explanation.prediction["label"]
    strongest = max(explanation.words, key=lambda word: abs(word.contributions[label]))
    colour = hue(STEPS if strongest.contributions[label] > 0 else -STEPS)
    assert "48;2;{};{};{}m{}".format(*colour, strongest.text) in out.splitlines()[2]
    assert "a dull and lovely film" in re.sub(r"\x1b\[[\d;]*m", "", out)


def test_markup_stays_text_in_a_page_and_in_a_notebook(tmp_path, six_classes, branchfit_cli):
    assert branchfit_cli("explain", six_classes, "x", MARKUP, "--html", tmp_path / "out.html") == (0, "", "")
    in_notebook = branchfit.load(six_classes).explain({"subject": "x", "body": MARKUP})._repr_html_()
    for html in ((tmp_path / "out.html").read_text(encoding="utf-8"), in_notebook):
        page = Page(html)
        assert MARKUP in page.text and all(label in page.text for label in LABELS[:-1])
        assert (page.tags.count("script"), page.tags.count("b"), page.tags.count("img")) == (1, 1, 0)
        assert not re.search(r"https?:|url\(|@import", html)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["one"], "'subject', 'body', in that order"),
        (["a", "b", "--label", "none"], "no label 'none': choose from"),
        (["a", "b", "--json", "--html", "x"], "leave out --html"),
        (["a", "b", "--html", "."], "is a folder"),
        (["a", "b", "--head", "other"], "no head 'other'"),
    ],
)
def test_a_mistake_gets_one_line(six_classes, branchfit_cli, arguments, message):
    code, out, error = branchfit_cli("explain", six_classes, *arguments)
    assert (code, out, len(error.splitlines())) == (1, "", 1) and message in error


def test_one_of_several_heads_must_be_chosen(tmp_path, tiny_classifier, branchfit_cli):
    folder = shutil.copytree(tiny_classifier / "model", tmp_path / "model")
    shutil.copy(folder / "heads/label.safetensors", folder / "heads/second.safetensors")
    assert "with --head NAME" in branchfit_cli("explain", folder, "film")[2]
    assert branchfit_cli("explain", folder, "film", "--head", "second")[0] == 0


def test_what_cannot_be_explained_is_refused(monkeypatch, model):
    with pytest.raises(branchfit.BranchFitError, match="give a string"):
        model.explain(["a list"])
    monkeypatch.setattr("branchfit.runtime.limits.MAX_CONTRIBUTIONS", 100)
    with pytest.raises(branchfit.BranchFitError, match="limit of 50 to explain"):
        model.explain("film " * 60)
