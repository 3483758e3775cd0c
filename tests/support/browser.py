"""Chromium, an accessibility check, and texts that would run in it if a page took them for markup."""

import os
import shutil

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from support.deployed import PATIENCE

MARKUP = '<img src=x onerror="window.ran=1"></script><b>bold</b> &amp;'
LABELS = ("<i>fine</i>", '"><img src=y onerror="window.ran=1">', "third")
PHONE = {"width": 375, "height": 667}

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not path:
        (pytest.fail if os.environ.get("BRANCHFIT_REQUIRE_BROWSER") == "1" else pytest.skip)("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, timeout=PATIENCE * 1000)


def inaccessible(page):
    """The rules of axe-core that the page breaks, each with the first element that breaks it."""
    return {broken["id"]: broken["nodes"][0]["html"] for broken in Axe().run(page).response["violations"]}
