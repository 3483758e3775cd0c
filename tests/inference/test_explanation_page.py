import re

import pytest
from playwright.sync_api import expect
from support.browser import LABELS, MARKUP, PHONE, browser, inaccessible  # noqa: F401
from support.deployed import PATIENCE, random_encoder, random_head
from support.explanations import made_up

import branchfit

CLASSES = tuple(f"class {letter}" for letter in "abcdefghijkl")
TEXT = "An unforgettable masterpiece with dreadful acting"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = random_encoder(tmp_path_factory.mktemp("explained"))
    random_head(folder, "label", LABELS)
    random_head(folder, "many", CLASSES)
    random_head(folder, "price", ("value",), task="regression")
    random_head(folder, "rows", head={"kind": "self_attention", "rows": 3, "att_width": 8})
    return folder


@pytest.fixture
def page(browser):
    with browser.new_context(viewport=PHONE) as context:
        context.set_default_timeout(PATIENCE * 1000)
        yield context.new_page()


def shown(page, model, head, text=TEXT):
    explanation = branchfit.load(model, head).explain(text)
    page.set_content(explanation.to_html())
    return explanation


def test_a_saved_page_works_alone(tmp_path, model, page):
    """A file has its own policy, which must let the widget run."""
    explanation, path = branchfit.load(model, "label").explain(MARKUP), tmp_path / "page.html"
    path.write_text(explanation.to_html(), encoding="utf-8")
    faults, requested = [], []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("request", lambda request: requested.append(request.url))
    page.goto(path.as_uri())
    assert page.text_content(".text") == MARKUP
    for label in LABELS:
        page.select_option("select.view", label)
        numbers = [float(number) for number in re.findall(r"[+-][\d.]+", page.text_content(".sum"))]
        start, logit = explanation.starting_point[label], explanation.logits[label]
        assert numbers == pytest.approx([start, logit - start, logit], abs=0.0051)
    assert (faults, requested) == ([], [path.as_uri()])


def test_every_class_has_its_probability_and_the_legend_names_the_chosen_one(model, page):
    probabilities = shown(page, model, "many").prediction["probabilities"]
    ranked = sorted(CLASSES, key=probabilities.get, reverse=True)
    page.get_by_text("4 more").click()
    listed = [f"{label} {probabilities[label]:.1%}" for label in ranked]
    assert page.locator(".probabilities li:visible").all_text_contents() == listed
    for label in (ranked[-1], ranked[0]):
        page.select_option("select.view", label)
        expect(page.locator(".legend")).to_contain_text(f"raises {label} ({probabilities[label]:.1%})")


def test_the_strongest_words_are_whole_and_follow_the_chosen_class(model, page):
    explanation = shown(page, model, "many")
    assert len(explanation.tokens) > 2 * len(TEXT.split())
    for label in CLASSES[:2]:
        page.select_option("select.view", label)
        listed = dict(item.split() for item in page.locator(".strongest li").all_text_contents())
        sums = dict.fromkeys(TEXT.split(), 0)
        for token in explanation.tokens:
            if token.end is not None and not token.text.isspace():
                sums[TEXT.split()[TEXT[: token.end].count(" ")]] += token.contributions[label]
        strongest = max(sums, key=lambda word: abs(sums[word]))
        assert listed.keys() == sums.keys() and next(iter(listed)) == strongest
        assert float(listed[strongest]) == pytest.approx(sums[strongest], abs=0.0051)
    assert page.locator(".word").all_text_contents() == TEXT.split()


def test_a_long_text_leads_with_its_deciding_sentences_which_follow_the_chosen_class(model, page):
    text = " ".join(f"{TEXT} in scene {number}." for number in range(12))
    explanation = shown(page, model, "many", text)
    for label in CLASSES[:2]:
        page.select_option("select.view", label)
        ranked = sorted(explanation.sentences, key=lambda sentence: -abs(sentence.contributions[label]))
        assert set(page.locator(".sentences bdi").all_text_contents()) == {sentence.text for sentence in ranked[:3]}
    assert page.locator(".sentences").bounding_box()["y"] < page.locator(".text").bounding_box()["y"]
    assert inaccessible(page) == {}


def test_a_multi_label_page_gives_its_threshold_and_any_notice(page):
    prediction = {"labels": ["a", "c"], "probabilities": {"a": 0.3, "b": 0.1, "c": 0.6}}
    explanation = made_up("so good", [1, 2], prediction, threshold=0.25, notice="<b>It cannot read this.")
    page.set_content(explanation.to_html())
    assert page.inner_text(".decision") == "Prediction: c (60.0%), a (30.0%)"
    assert page.locator(".probabilities bdi").all_text_contents() == ["c", "a", "b"]
    assert page.inner_text(".rule") == "A label is given when its probability is at least 25.0%."
    assert page.inner_text(".notice") == "<b>It cannot read this."
    assert inaccessible(page) == {}


def test_the_keyboard_alone_reaches_each_word_s_numbers(model, page):
    explanation = shown(page, model, "price", "the film was good")
    for _ in range(2):
        page.keyboard.press("Tab")
    for key, at in [("ArrowRight", 0), ("End", -1), ("ArrowLeft", -2), ("Home", 0)]:
        page.keyboard.press(key)
        word = explanation.words[at]
        expect(page.get_by_role("status")).to_contain_text(f"{word.text}: contribution")
        contribution, weight = map(float, re.findall(r"[+-]?\d[\d.]*", page.get_by_role("status").inner_text()))
        assert contribution == pytest.approx(word.contributions["value"], rel=0.05)
        assert weight == pytest.approx(100 * word.weight, abs=0.051)


def test_the_legend_stays_in_view_beside_a_long_text_on_a_phone_and_never_hides_the_prediction(model, page):
    shown(page, model, "label", f"{TEXT}. " * 60)
    words, legend = page.locator(".word"), page.locator(".legend")
    words.nth(words.count() // 2).click()
    expect(legend).to_be_in_viewport(ratio=0.99)
    expect(legend).to_contain_text("contribution")

    # As in a report, where the widget rises from the foot of the screen.
    page.add_style_tag(content="h1 { height: 90vh; }")
    page.evaluate("scrollTo(0, 0)")
    above = page.locator(".strongest").bounding_box()
    assert legend.bounding_box()["y"] >= above["y"] + above["height"]


def test_a_regression_s_value_is_not_called_a_logit(model, page, branchfit_cli):
    value = shown(page, model, "price").prediction["value"]
    code, printed, _ = branchfit_cli("explain", model, TEXT, "--head", "price")
    for words in (page.inner_text("body"), printed):
        assert float(re.search(r"value ([+-][\d.]+)", words)[1]) == pytest.approx(value, rel=0.01)
        assert "logit" not in words
    assert code == 0


@pytest.mark.parametrize("head", ["many", "price", "rows"])
def test_the_page_is_accessible(model, page, head):
    shown(page, model, head)
    assert inaccessible(page) == {}
