import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import expect
from support.browser import LABELS, MARKUP, PHONE, browser, inaccessible  # noqa: F401
from support.deployed import PATIENCE, random_encoder, random_head, served, wait_until
from support.enriched import random_transformer
from support.runs import sample_rows

import branchfit
from branchfit.serving.engine import heads as head_folder

HEAD = "<u>mine</u>"
PREFIX = "/tools/triage"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = random_encoder(tmp_path_factory.mktemp("demo"))
    random_head(folder, HEAD, LABELS)
    random_head(folder, "mail", ("value",), task="regression", text=["<s>subject</s>", "body"])
    return folder


@pytest.fixture(scope="module")
def client(model):
    with served(model) as client:
        yield client


class Forwarder(BaseHTTPRequestHandler):
    def forward(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.flowing.wait(PATIENCE)
        answer = httpx.Response(502 if self.path.startswith(PREFIX) else 404)
        if proxy.client and self.path.startswith(PREFIX):
            headers = {name: self.headers[name] for name in ("Accept", "Content-Type") if name in self.headers}
            path = self.path.removeprefix(PREFIX) or "/"
            answer = proxy.client.request(self.command, path, content=body, headers=headers)
        # The page drops a request when the text changes.
        with suppress(ConnectionError):
            self.send_response_only(answer.status_code)
            for header in answer.headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(answer.content)

    do_GET = do_POST = forward


@pytest.fixture
def proxy(client):
    """Strips `PREFIX`, and sends no header about it. It hangs unless `flowing`, and answers 502 without a `client`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Forwarder) as proxy:
        proxy.client, proxy.flowing = client, threading.Event()
        proxy.base_url = f"http://127.0.0.1:{proxy.server_port}{PREFIX}"
        proxy.flowing.set()
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        yield proxy
        proxy.flowing.set()
        proxy.shutdown()


@contextmanager
def visited(browser, client, path="/"):
    """Fails if the page throws, runs a user's markup, breaks its policy or asks for anything outside `base_url`."""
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
    """Each word's hue and opacity, as the browser painted them."""
    painted = page.eval_on_selector_all(".word", "all => all.map(word => getComputedStyle(word).backgroundColor)")
    channels = [[*map(float, re.findall(r"[\d.]+", colour)), 1] for colour in painted]
    return [tuple(colour[:3]) for colour in channels], [colour[3] for colour in channels]


def explained(page, text):
    page.locator("textarea").first.fill(text)
    expect(page.locator(".text").first).to_have_text(text)


def test_a_typed_text_is_explained_and_markup_stays_text(browser, model, client):
    with visited(browser, client) as page:
        expect(page.locator("#head option")).to_have_text([HEAD, "mail"])
        page.fill("textarea", MARKUP)
        expect(page.locator(".text")).to_have_text(MARKUP)
        assert sorted(page.locator("select.view option").all_text_contents()) == sorted(LABELS)
        assert page.locator("main img, main u, main script, .text b, .decision i").count() == 0

        last = branchfit.load(model, HEAD, precision="fp32").explain(MARKUP).words[-1]
        for label in LABELS[:2]:
            page.select_option("select.view", label)
            page.mouse.move(0, 0)
            page.locator(".word").last.hover()
            numbers = map(float, re.findall(r"[+-]?[\d.]+", page.inner_text("output").rpartition(": contribution")[2]))
            assert [*numbers] == [
                pytest.approx(last.contributions[label], abs=6e-4),
                pytest.approx(100 * last.weight, abs=0.06),
            ]

        varies = {}
        for mode in ("both", "weight", "direction"):
            page.select_option("select.mode", mode)
            varies[mode] = [len(set(values)) > 1 for values in colours(page)]
        assert varies == {"both": [True, True], "weight": [False, True], "direction": [True, False]}

        page.fill("textarea", "סרט נפלא")
        expect(page.locator(".text")).to_have_text("סרט נפלא")
        assert page.locator(".word").last.bounding_box()["x"] < page.locator(".word").first.bounding_box()["x"]
        assert page.input_value("select.mode") == "direction"

        page.select_option("#head", "mail")
        page.get_by_role("textbox", name="body").fill("Second field")
        expect(page.locator(".text")).to_have_text(["סרט נפלא", "Second field"])
        expect(page.locator("#fields label")).to_have_text(["<s>subject</s>", "body"])


def test_a_picked_class_is_shown_until_the_prediction_changes(browser, tiny_classifier):
    texts = [text[:200] for text, _ in sample_rows()[:30]]
    by_label = {"neg": [], "pos": []}
    for text, label in zip(texts, branchfit.load(tiny_classifier, precision="fp32").predict(texts), strict=True):
        by_label[label].append(text)
    with served(tiny_classifier) as client, visited(browser, client) as page:
        explained(page, by_label["neg"][0])
        page.select_option("select.view", "pos")
        for text, shown in [(by_label["neg"][1], "pos"), (by_label["pos"][0], "pos"), (by_label["neg"][0], "neg")]:
            explained(page, text)
            assert page.input_value("select.view") == shown


def test_an_unlikely_class_is_explained_on_request(browser, tmp_path, tmp_path_factory):
    random_head(random_transformer(tmp_path, tmp_path_factory, "headless"), "head", ("a", "b", "c", "d", MARKUP))
    with served(tmp_path) as client, visited(browser, client) as page:
        explained(page, "A wonderful film.")
        on_request = page.locator("select.view optgroup option")
        for label in on_request.all_text_contents():
            page.select_option("select.view", label)
            expect(page.locator("select.view > option:checked")).to_have_text(label)
            expect(page.get_by_role("alert")).to_be_empty()
        expect(on_request).to_have_count(1)


def test_the_page_asks_for_the_token_and_shows_refusals(browser, model):
    with served(model, token="s3cret", text_tokens=20) as client, visited(browser, client) as page:
        for token, message in [("wrong", "Enter this service's token."), ("s3cret", "That token is wrong.")]:
            expect(page.get_by_role("alert")).to_have_text(message)
            page.fill("#token", token)
            page.get_by_role("button", name="Enter").click()
        page.fill("textarea", "too long " * 20)
        expect(page.get_by_role("alert")).to_contain_text("limit of 20 tokens")
        page.fill("textarea", "short")
        expect(page.locator(".text")).to_have_text("short")
        expect(page.get_by_role("alert")).to_be_empty()


def test_a_stopped_service_is_reported_in_place_of_the_last_prediction(browser, model):
    with served(model) as client, visited(browser, client) as page:
        explained(page, "first")
        client.server.should_exit = True
        wait_until(lambda: not client.server.servers[0].is_serving() and not client.server.server_state.connections)
        page.fill("textarea", "second")
        expect(page.get_by_role("alert")).to_contain_text("The service cannot be reached")
        expect(page.locator("#explanation")).to_be_empty()


def test_a_service_that_hangs_or_is_down_behind_a_proxy_is_reported_until_it_is_back(browser, client, proxy):
    with visited(browser, proxy) as page:
        explained(page, "first")
        proxy.flowing.clear()
        page.fill("textarea", "second")
        expect(page.get_by_role("alert")).to_contain_text("has not answered yet")
        expect(page.locator("#explanation")).to_be_empty()
        proxy.client = None
        proxy.flowing.set()
        expect(page.get_by_role("alert")).to_contain_text("The service cannot be reached")
        proxy.client = client
        expect(page.locator(".text")).to_have_text("second")
        expect(page.get_by_role("alert")).to_be_empty()


def test_the_texts_and_the_head_outlast_another_head_and_a_reload(browser, client):
    with visited(browser, client) as page:
        page.select_option("#head", "mail")
        page.get_by_role("textbox", name="body").fill("Nothing works")
        explained(page, "Help")
        page.select_option("#head", HEAD)
        expect(page.locator(".text")).to_have_text(["Help"])
        page.select_option("#head", "mail")
        expect(page.locator(".text")).to_have_text(["Help", "Nothing works"])
        page.reload()
        expect(page.locator(".text")).to_have_text(["Help", "Nothing works"])
        assert [box.input_value() for box in page.locator("textarea").all()] == ["Help", "Nothing works"]


def test_a_blank_text_gets_no_prediction(browser, client):
    with visited(browser, client) as page:
        for blank in ("   ", "\n\t\u00a0\u200b"):
            explained(page, "words")
            page.fill("textarea", blank)
            expect(page.locator("#explanation > *")).to_have_count(0)
            expect(page.get_by_role("alert")).to_be_empty()


def test_a_head_that_is_refused_or_deleted_gets_a_notice_and_no_other_answers_for_it(monkeypatch, tmp_path, browser):
    monkeypatch.setattr(head_folder, "POLL_SECONDS", 0.02)
    folder = random_encoder(tmp_path)
    path, _ = random_head(folder, "chosen"), random_head(folder, "other")
    whole = path.read_bytes()
    with served(folder) as client, visited(browser, client) as page:
        notice = page.locator("#notice")
        explained(page, "first")
        path.write_bytes(whole[:-50])
        wait_until(lambda: client.get("/heads").json()["refused"])
        explained(page, "second")
        expect(notice).to_have_text(re.compile("“chosen” was refused .*truncated.* last good version answers"))

        path.unlink()
        wait_until(lambda: "chosen" not in client.get("/heads").json()["heads"])
        page.fill("textarea", "third")
        expect(notice).to_have_text("The head “chosen” was removed. Choose another.")
        expect(page.locator("#explanation")).to_be_empty()
        expect(page.locator("#head option:checked")).to_have_text("chosen (removed)")
        assert inaccessible(page) == {}

        page.select_option("#head", "other")
        expect(page.locator(".text")).to_have_text("third")
        expect(notice).to_be_empty()


def test_the_page_is_accessible_and_fits_a_phone(browser, client):
    with visited(browser, client) as page:
        explained(page, "A wonderful film, " + "long" * 30)
        assert inaccessible(page) == {}
        page.set_viewport_size(PHONE)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        assert inaccessible(page) == {}


@pytest.mark.parametrize("end", ["", "/"])
def test_the_page_works_under_a_proxy_s_prefix(browser, proxy, end):
    with visited(browser, proxy, end) as page:
        explained(page, "A wonderful film.")
        assert page.get_by_role("link", name="API").get_attribute("href") == f"{proxy.base_url}/docs"


def test_the_openapi_docs_load_nothing_from_outside_and_their_example_runs_under_a_prefix(browser, proxy):
    with visited(browser, proxy, "/docs") as page:
        expect(page.locator(".opblock-summary-path")).to_have_text(
            ["/predict", "/explain", "/heads", "/metrics", "/health"]
        )
        page.locator(".opblock-summary-path", has_text="/predict").click()
        page.get_by_role("button", name="Try it out").click()
        with page.expect_response(f"{proxy.base_url}/predict") as answer:
            page.get_by_role("button", name="Execute").click()
        assert answer.value.json()["predictions"][0]["label"] in LABELS
