"""Retake docs/label.png from the real page: python docs/screenshot_label.py. Needs Chromium on PATH."""

import csv
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

SAMPLE, CLASSES, LABELS = Path(__file__).parents[1] / "data/sample/train.csv", ["positive", "negative"], 82


def main(folder: Path) -> None:
    with SAMPLE.open(encoding="utf-8") as source, (folder / "reviews.csv").open("w", encoding="utf-8") as file:
        keys = {row["text"]: "1" if row["label"] == "pos" else "2" for row in csv.DictReader(source)}
        csv.writer(file).writerows([text] for text in ["text", *keys])
    words = [sys.executable, "-m", "branchfit", "label", "reviews.csv", "--classes", ",".join(CLASSES), "--port", "0"]
    with (
        subprocess.Popen(words, cwd=folder, stderr=subprocess.PIPE, text=True) as server,
        sync_playwright() as playwright,
    ):
        try:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1080, "height": 505}, device_scale_factor=1.5)
            page.set_default_timeout(120_000)
            page.goto(next(found[0] for line in server.stderr or () if (found := re.search(r"http://\S+", line))))
            page.get_by_text("400 distinct texts.", exact=True).wait_for()
            for _ in range(LABELS):
                page.keyboard.press(keys[page.inner_text("#fields .text")])
                page.wait_for_selector("body:not([aria-busy=true])")
                page.wait_for_timeout(200)
            while page.text_content("#guess") != f"Guess: {CLASSES[int(keys[page.inner_text('#fields .text')]) - 1]}":
                page.keyboard.press(keys[page.inner_text("#fields .text")])
                page.wait_for_selector("body:not([aria-busy=true])")
            page.wait_for_selector("#legend")
            page.wait_for_function("() => project.score.curve.at(-1).labels === project.labelled")
            page.screenshot(path=Path(__file__).with_name("label.png"))
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
