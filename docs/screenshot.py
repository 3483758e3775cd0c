"""Retake docs/demo.png: python docs/screenshot.py [MODEL [TEXT]]. Needs Chromium on PATH.

With no MODEL, it runs the README's first command, and serves the model that this makes.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

CHECKOUT = Path(__file__).parents[1]
BRANCHFIT = [sys.executable, "-m", "branchfit"]
TEXT = "The first half is boring, but the ending is brilliant."


def fit_first_model(run: str) -> None:
    arguments = re.findall(r"bin/branchfit (fit .*)", (CHECKOUT / "README.md").read_text(encoding="utf-8"))[0]
    subprocess.run([*BRANCHFIT, *arguments.split(), "--out", run], cwd=CHECKOUT, check=True)


def photograph(model: str, text: str = TEXT) -> None:
    serve = [*BRANCHFIT, "serve", model, "--port", "0"]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as service, sync_playwright() as playwright:
        try:
            assert service.stderr
            line = service.stderr.readline()
            assert line.startswith("Serving"), line
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 968, "height": 600}, device_scale_factor=1.5)
            page.set_default_timeout(120_000)
            page.goto(line.split()[-1])
            page.fill("textarea", text)
            strongest = page.locator(".strongest bdi").first.inner_text()
            page.locator("textarea").blur()
            page.locator(".text").get_by_text(strongest, exact=True).first.hover()
            page.locator("main").screenshot(path=CHECKOUT / "docs/demo.png")
        finally:
            service.terminate()


if __name__ == "__main__":
    if sys.argv[1:]:
        photograph(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            fit_first_model(f"{folder}/run")
            photograph(f"{folder}/run")
