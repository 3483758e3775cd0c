"""The real command, in real Chromium and under `kill -9`."""

import csv
import os
import random
import socket
import subprocess
import threading

import httpx
import pytest
from playwright.sync_api import expect
from support.browser import MARKUP, PHONE, browser, inaccessible  # noqa: F401
from support.deployed import PATIENCE
from support.forked_commands import forked_commands
from support.labelling import (
    CLASSES,
    label_arguments,
    label_client,
    label_command,
    opened,
    press,
    shown,
    true_class,
    unlabelled,
    visit,
)
from support.runs import write_csv
from support.tickets import tickets

import branchfit
from branchfit.labelling.project import Project

KILLS = 20 if "BRANCHFIT_KILLS" in os.environ else 3


def test_from_a_raw_file_to_a_saved_model_with_the_keyboard_alone(tmp_path, browser):
    path = unlabelled(tmp_path)
    with label_command(path, "trainer.max_steps=10") as client:
        page = visit(browser, client.base_url)
        for name in CLASSES:
            page.keyboard.type(name)
            press(page, "Enter")
        expect(page.locator("#start")).to_be_visible()
        assert not inaccessible(page)
        press(page, "Escape", "l")
        first = shown(page)
        press(page, "ArrowRight")
        assert shown(page) != first
        press(page, "ArrowLeft")
        assert shown(page) == first
        for _ in range(30):
            press(page, str(1 + list(CLASSES).index(true_class(shown(page)))))
        expect(page.locator("#count")).to_have_text("30 labelled")
        expect(page.locator("#interval")).to_contain_text("95% interval")
        while "random" in page.text_content("#why"):
            expect(page.locator("#guess")).to_be_empty()
            press(page, str(1 + list(CLASSES).index(true_class(shown(page)))))
        expect(page.locator("#fields .for").first).to_be_visible()
        assert not inaccessible(page)
        accepted, guess = shown(page), page.text_content("#guess b")
        press(page, "Enter")
        expect(page.locator("#saved")).to_have_text(f"Saved: {guess}")

        press(page, "Escape", "r")
        expect(page.locator("#labelled li").first).to_contain_text(accepted)
        expect(page.locator("#doubts-note")).to_contain_text("left out")
        assert not inaccessible(page)
        press(page, "Tab", "Tab", "Tab", "Enter")
        assert shown(page) == accepted
        page.keyboard.type(true_class(accepted)[:3])
        press(page, "Enter", "Escape", "s")
        page.keyboard.type("money")
        press(page, "Enter", "Tab", "Tab", "Tab", "Space", "Tab", "b")
        assert not inaccessible(page)
        press(page, "Tab", "Enter")
        expect(page.locator("#search-note")).to_contain_text("No row")

        press(page, "Escape", "f", "Enter")
        expect(page.locator("#outcome")).to_contain_text("Next, classify a file: branchfit predict tickets-labels/run")
        expect(page.locator("#outcome")).to_contain_text("Its accuracy is")
        assert not inaccessible(page) and not page.errors
        assert all(address.startswith(str(client.base_url)) for address in page.addresses)
    assert branchfit.load(tmp_path / "tickets-labels/run").predict(["the money was paid"]) == ["billing"]
    with (tmp_path / "tickets-labels/labelled.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert all(
        row["label"] in ("", true_class(row["text"])) and bool(row["label"]) != bool(row["guess"]) for row in rows
    )
    assert len(rows) == 120 and all(row["label"] for row in rows if "money" in row["text"])


def test_many_classes_several_labels_any_text_and_a_server_that_goes_away(tmp_path, browser):
    rows = [(MARKUP, f"مرحبا بالعالم {text}") for text, _ in tickets(30)]
    path = write_csv(tmp_path / "rows.csv", rows, ("subject", "body"))
    (tmp_path / "classes.yaml").write_text("".join(f"- topic {number}\n" for number in range(149)) + f"- '{MARKUP}'")
    arguments = ["--text", "subject", "--text", "body", "--task", "multi_label", "--classes", "classes.yaml"]
    with label_command(path, *arguments) as client:
        page, other = visit(browser, client.base_url, viewport=PHONE), visit(browser, client.base_url)
        assert shown(page) != shown(other)
        assert page.locator("#fields .text").first.text_content() == MARKUP
        assert page.locator("#fields .text").last.evaluate("box => box.matches(':dir(rtl)')")
        while "random" not in page.text_content("#why"):
            press(page, "Enter")
        for typed in ("ic 148", "onerror"):
            page.keyboard.type(typed)
            press(page, "Enter")
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        press(page, "Enter")
        expect(page.locator("#saved")).to_have_text(f"Saved: topic 148, {MARKUP}")
        for view in "rc":
            press(page, "Escape", view)
        press(page, "Escape", "l")
        assert not page.evaluate("window.ran") and not page.locator("img").count() and not page.errors
        other.close()
        client.process.kill()
    with Project.open(tmp_path / "rows-labels") as project:
        text, count = shown(page), len(project.labels.by_key)
    press(page, "Enter")
    expect(page.locator("#problem")).to_contain_text("cannot be reached")
    assert page.text_content("#saved") == "Not saved." and shown(page) == text
    with label_command(path, *arguments, port=client.base_url.port):
        expect(page.locator("#problem")).to_be_empty()
        press(page, "Enter")
        expect(page.locator("#count")).to_have_text(f"{count + 1} labelled")


@pytest.mark.slow
def test_kills_lose_no_acknowledged_label(tmp_path):
    path, draw, acknowledged = unlabelled(tmp_path, 3000), random.Random(0), {}
    arguments = label_arguments(path, "--classes", ",".join(CLASSES), "--project", "project")
    imported_once = "branchfit.labelling.page.server", "branchfit.settings.auto"
    with forked_commands(*imported_once, stderr=subprocess.PIPE, cwd=tmp_path) as commands:
        for _ in range(KILLS):
            with commands.killable(*arguments) as (kill, lines), label_client(lines) as client:
                killer = threading.Timer(draw.uniform(0, 0.2), kill)
                with pytest.raises(httpx.TransportError):
                    while True:
                        turn, cell = client.post("/api/next").json()["turn"], draw.choice(list(CLASSES))
                        action = {"kind": "label", "keys": [turn["key"]], "cell": cell, "origin": turn["origin"]}
                        client.post("/api/act", json=action).raise_for_status()
                        assert turn["key"] not in acknowledged
                        acknowledged[turn["key"]] = cell
                        if not killer.ident:
                            killer.start()
    with opened(path, encoded=False) as loop:
        kept = {key: label.cell for key, label in loop.project.labels.by_key.items()}
    assert len(acknowledged) >= KILLS and acknowledged.items() <= kept.items()


def test_only_the_page_or_the_tokens_holder_may_ask(tmp_path):
    path = unlabelled(tmp_path, 10)
    with label_command(path) as client:
        assert client.get("/api/status", headers={"Host": "tickets.example"}).status_code == 403
        assert client.post("/api/act", content=b" " * 1_000_001).status_code == 413
        del client.headers["Labeller"]
        assert client.post("/api/finish?train=false").status_code == 422
    with label_command(path, "--token", "secret") as client:
        assert client.get("/api/status").status_code == 401
        assert client.get("/api/status", headers={"Authorization": "Bearer secret"}).json()["pool"] == 10
        client.process.terminate()
        assert client.process.wait(PATIENCE) == 0


def test_a_port_in_use_is_named_before_anything_is_written(tmp_path, branchfit_cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = ["--port", taken.getsockname()[1], "--project", tmp_path / "project"]
        code, _, errors = branchfit_cli("label", unlabelled(tmp_path), *arguments)
    assert code == 1 and "change --host or --port" in errors and not (tmp_path / "project").exists()


@pytest.mark.parametrize(
    ("arguments", "fix"), [(["data.text=body"], "use --text"), (["--label", "a", "--label", "b"], "give --label once")]
)
def test_options_that_would_not_be_heeded_are_refused(tmp_path, branchfit_cli, arguments, fix):
    code, _, errors = branchfit_cli("label", unlabelled(tmp_path), "--project", tmp_path / "project", *arguments)
    assert code == 1 and fix in errors and not (tmp_path / "project").exists()


def test_the_keys_work_wherever_the_focus_is(tmp_path, browser):
    arguments = ["--task", "multi_label", "--classes", ",".join(f"{number} stars" for number in range(1, 13))]
    with label_command(write_csv(tmp_path / "rows.csv", [("superb", "")]), *arguments) as client:
        page = visit(browser, client.base_url)
        expect(page.locator("#more")).to_contain_text("a space before a number")
        page.click("h1")
        page.keyboard.type(" 12")
        press(page, "Enter")
        expect(page.locator("#accept")).to_contain_text("12 stars")
        client.post("/api/act", json={"kind": "rename", "name": "12 stars", "to": "best"}).raise_for_status()
        expect(page.locator("#accept")).not_to_contain_text("12 stars")
        press(page, "Enter")
        assert shown(page) == "No text is left to label."
        press(page, "1", "ArrowLeft")
        assert shown(page) == "superb" and not page.errors
