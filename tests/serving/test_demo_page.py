import re
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect
from support.browser import LABELS, MARKUP, browser  # noqa: F401
from support.deployed import PATIENCE, random_encoder, random_head, served

import branchfit

HEAD = "<u>mine</u>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = random_encoder(tmp_path_factory.mktemp("demo"))
    random_head(folder, HEAD, LABELS)
    random_head(folder, "mail", ("value",), task="regression", text=["<s>subject</s>", "body"])
    return folder


@contextmanager
def visited(browser, client, path="/"):
    """Fails if the page throws, runs a user's markup, breaks its policy or asks anything of another origin."""
    origin, faults = str(client.base_url), []
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.route(lambda url: not url.startswith(origin), lambda route: (faults.append(route.request), route.abort()))
        page.goto(origin + path)
        yield page
        assert page.evaluate("window.ran") is None
    assert faults == []


def colours(page):
    """Each token's hue and opacity, as the browser painted them."""
    painted = page.eval_on_selector_all(".token", "all => all.map(token => getComputedStyle(token).backgroundColor)")
    channels = [[*map(float, re.findall(r"[\d.]+", colour)), 1] for colour in painted]
    return [tuple(colour[:3]) for colour in channels], [colour[3] for colour in channels]


def test_a_typed_text_is_explained_and_markup_stays_text(browser, model):
    with served(model) as client, visited(browser, client) as page:
        expect(page.locator("#head option")).to_have_text([HEAD, "mail"])
        page.fill("textarea", MARKUP)
        expect(page.locator(".text")).to_have_text(MARKUP)
        assert sorted(page.locator("select.view option").all_text_contents()) == sorted(LABELS)
        assert page.locator("main img, main u, main script, .text b, .decision i").count() == 0

        last = branchfit.load(model, HEAD, precision="fp32").explain(MARKUP).tokens[-1]
        for label in LABELS[:2]:
            page.select_option("select.view", label)
            page.mouse.move(0, 0)
            page.locator(".token").last.hover()
            numbers = map(float, re.findall(r"[+-]?[\d.]+", page.inner_text("output")))
            assert [*numbers] == [
                pytest.approx(100 * last.weight, abs=0.01),
                pytest.approx(last.contributions[label], abs=2e-4),
            ]

        varies = {}
        for mode in ("both", "weight", "direction"):
            page.select_option("select.mode", mode)
            varies[mode] = [len(set(values)) > 1 for values in colours(page)]
        assert varies == {"both": [True, True], "weight": [False, True], "direction": [True, False]}

        page.fill("textarea", "סרט נפלא")
        expect(page.locator(".text")).to_have_text("סרט נפלא")
        assert page.locator(".token").last.bounding_box()["x"] < page.locator(".token").nth(2).bounding_box()["x"]
        assert [page.input_value(f"select.{name}") for name in ("view", "mode")] == [LABELS[1], "direction"]

        page.select_option("#head", "mail")
        page.get_by_label("body").fill("Second field")
        expect(page.locator(".text")).to_have_text(["סרט נפלא", "Second field"])
        expect(page.locator("#fields label")).to_have_text(["<s>subject</s>", "body"])


def test_the_page_asks_for_the_token_and_shows_refusals(browser, model):
    with served(model, token="s3cret", text_tokens=20) as client, visited(browser, client) as page:
        for token, message in [("wrong", "Enter this service's token."), ("s3cret", "That token is wrong.")]:
            expect(page.get_by_role("alert")).to_have_text(message)
            page.fill("#token", token)
            page.press("#token", "Enter")
        page.fill("textarea", "too long " * 20)
        expect(page.get_by_role("alert")).to_contain_text("limit of 20 tokens")
        page.fill("textarea", "short")
        expect(page.locator(".text")).to_have_text("short")
        expect(page.get_by_role("alert")).to_be_empty()


def test_the_openapi_docs_load_nothing_from_outside(browser, model):
    with served(model) as client, visited(browser, client, "/docs") as page:
        expect(page.locator(".opblock-summary-path")).to_have_text(["/health", "/predict", "/explain", "/heads"])
