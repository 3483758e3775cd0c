"""A labelling project in this process, and the real command in another."""

import os
import re
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import httpx
import uvicorn

from branchfit.labelling.embedding import Embedder
from branchfit.labelling.encoded import EncodedPool
from branchfit.labelling.finishing import Finisher
from branchfit.labelling.labels import SetLabel
from branchfit.labelling.loop import Loop
from branchfit.labelling.page.app import create_app
from branchfit.labelling.page.views import Views
from branchfit.labelling.pool import TextFile
from branchfit.labelling.project import Project
from support.deployed import PATIENCE, wait_until
from support.runs import write_csv
from support.tickets import WORDS, tickets

CLASSES = dict.fromkeys(WORDS, "")


def unlabelled(folder, count=120):
    return write_csv(
        folder / "tickets.csv", [(at, text) for at, (text, _) in enumerate(tickets(count))], ("id", "text")
    )


def true_class(text):
    return next(name for name, words in WORDS.items() if set(words) & set(text.split()))


@contextmanager
def opened(path, classes=CLASSES, encoded=True, pretrained="bundled", **reading):
    file = TextFile(str(path), **reading)
    with Project.open(path.with_name("project")) as project:
        pool = project.take_up(file, classes)
        loop = Loop(project, EncodedPool(pool, Embedder(pretrained, []), file.task), seed=0)
        while encoded and not loop.texts.complete:
            loop.texts.encode_more()
        loop.file = file
        yield loop


def answer(loop, count, labeller="ann", truth=true_class):
    """Label as a person would. Gives the turns."""
    turns = []
    for number in range(count):
        if number % 5 == 0:
            loop.refit()
        turns.append(turn := loop.next_turn(labeller))
        cell = truth(loop.pool.documents[turn.row][0])
        loop.act(labeller, SetLabel(keys=[loop.pool.keys[turn.row]], cell=cell, origin=turn.origin))
    return turns


@contextmanager
def served(loop, *overrides):
    """Gives the page's address. The model is fitted once, and not in the background, so that its guesses are steady."""
    loop.refit()
    app = create_app(loop, Views(loop, loop.file), Finisher(loop, loop.file, overrides), None, True)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        thread = threading.Thread(target=server.run, args=([listening],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield f"http://127.0.0.1:{listening.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def label_arguments(path, *arguments, port=0):
    return list(map(str, ["label", path, "--pretrained", "bundled", "--port", port, *arguments]))


def label_client(messages):
    """For the command that prints these lines."""
    said = ""
    for line in messages:
        said += line
        if url := re.search(r"(?<=Label them at )http://\S+", line):
            connection = {"base_url": url[0], "timeout": PATIENCE, "trust_env": False, "verify": False}
            return httpx.Client(headers={"Labeller": "ann"}, **connection)
    raise AssertionError(said)


@contextmanager
def label_command(path, *arguments, port=0, **options):
    """Gives a client, whose `process` is the command."""
    command = [sys.executable, "-m", "branchfit", *label_arguments(path, *arguments, port=port)]
    options = {"stderr": subprocess.PIPE, "text": True, "cwd": path.parent, "env": os.environ} | options
    with subprocess.Popen(command, **options) as process:
        try:
            with label_client(process.stderr) as client:
                client.process = process
                yield client
        finally:
            process.kill()


def visit(browser, url, **options):
    page = browser.new_page(**options)
    page.set_default_timeout(PATIENCE * 1000)
    page.errors, page.addresses = [], []
    page.on("pageerror", lambda error: page.errors.append(error))
    page.on("request", lambda request: page.addresses.append(request.url))
    page.goto(str(url))
    page.wait_for_selector("nav [aria-current=true]")
    return page


def settle(page):
    page.wait_for_selector("body:not([aria-busy=true])")


def press(page, *keys):
    for key in keys:
        settle(page)
        page.keyboard.press(key)
    settle(page)


def shown(page):
    return page.locator("#fields .text").last.text_content()
