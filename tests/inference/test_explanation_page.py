import re

import pytest
from support.browser import LABELS, MARKUP, browser  # noqa: F401
from support.deployed import PATIENCE, random_encoder, random_head

import branchfit


def test_a_saved_page_works_alone(tmp_path, browser):
    """The widget itself is tested in the demo page. A file has its own policy, which must let the widget run."""
    folder = random_encoder(tmp_path / "model")
    random_head(folder, "label", LABELS)
    explanation, path = branchfit.load(folder).explain(MARKUP), tmp_path / "page.html"
    path.write_text(explanation.to_html(), encoding="utf-8")
    page, faults, requested = browser.new_page(), [], []
    page.set_default_timeout(PATIENCE * 1000)
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("request", lambda request: requested.append(request.url))
    page.goto(path.as_uri())
    assert page.text_content(".text") == MARKUP
    for label in LABELS:
        page.select_option("select.view", label)
        numbers = [float(number) for number in re.findall(r"[+-][\d.]+", page.text_content(".sum"))]
        bias, logit = explanation.bias[label], explanation.logits[label]
        assert numbers == pytest.approx([logit - bias, bias, logit], abs=1e-3)
    assert (faults, requested) == ([], [path.as_uri()])
