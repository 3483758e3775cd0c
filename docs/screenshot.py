"""Retake docs/demo.png from the real service: python docs/screenshot.py MODEL [TEXT]. Needs Chromium on PATH."""

import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

TEXT = (
    "I expected a dull evening, and the first half hour is indeed slow and badly written. But then the two leads "
    "meet, and the film becomes wonderful: funny, warm and beautifully shot. I loved it, and highly recommend it."
)


def main(model: str, text: str = TEXT) -> None:
    words = [sys.executable, "-m", "branchfit", "serve", model, "--port", "0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as service, sync_playwright() as playwright:
        try:
            assert service.stderr
            line = service.stderr.readline()
            assert line.startswith("Serving"), line
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 968, "height": 600}, device_scale_factor=1.5)
            page.set_default_timeout(120_000)
            page.goto(line.split()[-1])
            page.fill("textarea", text)
            page.wait_for_selector(".token")
            page.locator("textarea").blur()
            weights = page.eval_on_selector_all(".token", "all => all.map(t => +t.title.match(/[\\d.]+/)[0])")
            page.locator(".token").nth(weights.index(max(weights))).hover()
            page.locator("main").screenshot(path=Path(__file__).with_name("demo.png"))
        finally:
            service.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
