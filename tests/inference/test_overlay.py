"""What a reader is shown of an explanation, whatever the medium."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from rich.console import Console
from support.explanations import made_up

import branchfit
from branchfit.inference.page.overlay import Overlay
from branchfit.inference.page.terminal import print_explanation

RARE = {"label": "rare", "probabilities": {"common": 0.7, "rare": 0.3}}


@pytest.fixture(scope="module")
def model(tiny_classifier):
    return branchfit.load(tiny_classifier, precision="fp32")


def view_of(explanation, label=None):
    overlay = Overlay(explanation)
    return overlay.views(overlay.labels(label)[:1])[0]


def printed(explanation):
    console = Console(width=200)
    with console.capture() as capture:
        print_explanation(explanation, None, console)
    return capture.get()


@given(st.text(" \n\r\t\0aﬁé\u0301\u200d\u3000🎬🏽㍿א<", max_size=20))
@example("  ﬁ e\u0301\u0301 👩🏽\u200d💻 ㍿\r\n ")
@example("")
def test_any_text_is_drawn_with_every_character_and_word_once(model, text):
    explanation = model.explain(text)
    [fragments] = Overlay(explanation).fields.values()
    assert "".join(fragment.text for fragment in fragments) == text
    assert [fragment.word for fragment in fragments if fragment.word] == explanation.words
    assert explanation.to_html().count('<span class="word ') == len(explanation.words)


def test_a_marker_s_share_is_the_starting_point_and_never_a_word():
    explanation = made_up("so scared", [1, 3])
    view = view_of(explanation)
    assert [word.text for word in view.words] == ["scared", "so"]
    assert view.sum == "starting point +5.00, words +4.00, value +9.00"
    for shown in (explanation._repr_html_(), printed(explanation)):
        assert view.sum in shown and "▸" not in shown


def test_a_repeated_word_is_listed_once_for_its_strongest_use():
    view = view_of(made_up("the useState the UseState don't the", [1, 2, 1, -2.5, 0.5, 0.5, 0.5, 1]))
    assert view.words == [("UseState", "-2.50", False), ("don't", "+1.50", True), ("the", "+1.00", True)]


def test_strength_follows_the_contribution_and_the_article_s_view_follows_attention():
    shades = view_of(made_up("a b c d", [0, 2, -1, 0], weights=[0.25, 0.125, 0.125, 0])).shades
    assert [shade.strength for shade in shades] == [0, 20, -10, 0]
    assert [(shade.opacity, shade.direction) for shade in shades] == [(20, 0), (10, 20), (10, -20), (0, 0)]


def test_a_long_text_leads_with_the_strongest_sentences_and_the_winning_side_first():
    text = " ".join(f"{opening} {'word ' * 14}end." for opening in ("Mild", "Against", "Strong", "Faint"))
    explanation = made_up(text, [share for first in (2, -4, 3, 1) for share in (first, *[0] * 16)], RARE)
    for label, openings in [("rare", ["Strong", "Mild", "Against"]), ("common", ["Against", "Strong", "Mild"])]:
        assert [quote.text.split()[0] for quote in view_of(explanation, label).sentences] == openings
    assert printed(explanation).index("Strong") < printed(explanation).index("Mild")
    assert view_of(made_up("One. Two. Three. Four.", [1] * 8)).sentences == []


@pytest.mark.parametrize(
    ("shares", "value", "shown"),
    [
        ([0.0000123456, -0.000002], 0.000456789, ["0.0004568", "+0.0000123", "-0.0000020"]),
        ([12345.678, -20.2], 231400.123, ["231400", "+12346", "-20"]),
        ([3.21987, 0.0001], 20240115.321, ["20240115.32", "+3.22", "+0.00"]),
    ],
)
def test_a_regression_has_significant_digits_in_any_unit(shares, value, shown):
    explanation = made_up("a b", shares, {"value": value})
    assert [Overlay(explanation).decision, *(word.amount for word in view_of(explanation).words)] == shown


def test_a_page_opens_on_the_predicted_label_and_says_how_a_threshold_chose_it():
    explanation = made_up("a", [1], RARE, threshold=0.2, positive_label="rare", notice="It cannot read this.")
    overlay = Overlay(explanation)
    assert (overlay.decision, overlay.labels()) == ("rare (30.0%)", ["rare", "common"])
    assert overlay.labels("common") == ["common", "rare"]
    assert printed(explanation).splitlines()[1:3] == [
        "“rare” is given when its probability is at least 20.0%.",
        "It cannot read this.",
    ]


def test_a_class_that_was_not_explained_keeps_its_probability_and_cannot_be_opened():
    explanation = made_up("a", [1], RARE, explained=["rare"])
    assert Overlay(explanation).labels() == ["rare"] and "70.0%" in explanation.to_html()
    with pytest.raises(branchfit.BranchFitError, match=r"use explain\(text, label='common'\)"):
        explanation.to_html("common")
