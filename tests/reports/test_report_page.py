"""A crowded report, as a browser lays it out."""

import pytest
from support.browser import PHONE, browser, inaccessible  # noqa: F401
from support.deployed import PATIENCE
from support.runs import sample_rows, train, write_csv

HEADS = ["the_department_" + "that_should_answer_" * 5, *"bcdef"]
CLASSES = [f"disappointment {index}" for index in range(28)]
DESKTOP, A4 = {"width": 1280, "height": 800}, {"width": 700, "height": 1000}
# What hides some of its content, each with the sign that it gives and whether the keyboard can scroll it.
CLIPPED = """[document.documentElement, ...document.querySelectorAll("main *:not(select)")]
    .filter((box) => box.scrollWidth > box.clientWidth + 1 || box.scrollHeight > box.clientHeight + 1)
    .filter((box) => box.parentElement ? getComputedStyle(box).overflow != "visible" : box.scrollWidth > innerWidth)
    .map((box) => [getComputedStyle(box, "::before").content, box.tabIndex])"""


@pytest.fixture(scope="module")
def report(tmp_path_factory, tiny_lm):
    folder = tmp_path_factory.mktemp("crowded")
    rows = [(text[:30], CLASSES[row % 28], *[row % 2] * 5) for row, (text, _) in enumerate(sample_rows()[:112])]
    data = write_csv(folder / "train.csv", rows, ("text", *HEADS))
    arguments = f"data.train={data}", f"data.label=[{','.join(HEADS)}]", "data.holdout=0.25", "data.folds=null"
    run = train(folder / "run", f"pretrained={tiny_lm}", *arguments, "baselines=[]", "save.report=true")
    return run / "report.html"


@pytest.fixture(scope="module")
def page(browser, report):
    page = browser.new_page()
    page.set_default_timeout(PATIENCE * 1000)
    page.goto(report.as_uri())
    assert page.locator(".scores tbody:visible").count() == 1 + len(HEADS)
    assert page.locator(".classes").first.locator("tbody th").all_inner_texts() == sorted(CLASSES)
    return page


def clipped(page, size, media="screen"):
    page.emulate_media(media=media)
    page.set_viewport_size(size)
    page.evaluate("new Promise((drawn) => requestAnimationFrame(() => requestAnimationFrame(drawn)))")
    return page.evaluate(CLIPPED)


@pytest.mark.parametrize(("size", "media"), [(DESKTOP, "screen"), (A4, "print")])
def test_nothing_is_cut_off_on_a_desktop_or_on_paper(page, size, media):
    assert clipped(page, size, media) == []


def test_on_a_phone_a_wide_table_says_that_it_scrolls(page):
    tables = clipped(page, PHONE)
    assert tables and all("Scroll sideways" in sign and tab_stop == 0 for sign, tab_stop in tables)


def test_the_report_is_accessible(page):
    clipped(page, PHONE)
    assert inaccessible(page) == {}
