"""`discover`, its clusters and its names."""

import json
import os
from collections import Counter

import numpy as np
import pytest
from sklearn.metrics import adjusted_mutual_info_score
from sklearn.preprocessing import normalize
from support.runs import write_csv
from support.topics import TOPICS, rows, texts

import branchfit
from branchfit.data.class_names import checked_classes
from branchfit.labelling.themes import discovery
from branchfit.labelling.themes.clustering import Clustering
from branchfit.labelling.themes.gaps import unfit_groups
from branchfit.labelling.themes.naming import name_groups
from branchfit.labelling.themes.phrases import Phrases
from branchfit.labelling.themes.templates import without_templates

ROWS = rows(160, 0, tuple(TOPICS))
TEXTS = texts(ROWS)


def texts_file(folder, column=TEXTS):
    return write_csv(folder / "texts.csv", list(enumerate(column)), ("id", "text"))


def assert_each_is_one_topic(themes):
    topics = [Counter(ROWS[row][1] for row in theme.rows) for theme in themes]
    assert sorted(topics, key=str) == [{topic: 40} for topic in sorted(TOPICS)]
    for theme, (topic,) in zip(themes, topics, strict=True):
        assert theme.name.split()[0] in TOPICS[topic].split()
        assert set(theme.examples) <= {TEXTS[row] for row in theme.rows}


def test_it_finds_the_topics_and_their_number():
    assert_each_is_one_topic(branchfit.discover(TEXTS, pretrained="bundled"))


def test_a_question_with_no_answer_is_in_no_theme():
    asked = [("What did you think?", text) for text in [*TEXTS, *[""] * 40]]
    themes = discovery.discover_themes(asked, 4, "bundled", "cpu")
    assert sorted(row for theme in themes for row in theme.rows) == list(range(len(TEXTS)))


def test_texts_beyond_the_sample_join_their_themes(monkeypatch):
    monkeypatch.setattr(discovery, "MAX_TEXTS", 100)
    monkeypatch.setattr(discovery, "TEXTS_AT_ONCE", 32)
    assert_each_is_one_topic(branchfit.discover(TEXTS, 4, pretrained="bundled"))


def test_a_forms_lines_and_a_signature_make_no_theme():
    forms = ["Dear team,\n{}\nSent from my phone", f"{'Describe your problem here. ' * 80}\n\n{{}}", "{}"]
    column = [forms[row % 3].format(text) for row, text in enumerate(TEXTS)]
    plain, in_forms = (branchfit.discover(given, 4, pretrained="bundled") for given in (TEXTS, column))
    assert [(theme.name, theme.rows) for theme in in_forms] == [(theme.name, theme.rows) for theme in plain]
    assert set(in_forms[0].examples) <= set(column)


def test_pasted_code_and_logs_make_no_theme_and_no_name():
    pasted = [
        "{text}\n```\nfatal error in worker {row}\n```",
        "2025-03-01T10:{row}:07Z kernel[{row}] /usr/lib/gpu_driver.so\n{text}",
        "{text}\n    at Module.render(bundle.js:{row}:12)\nOS version: Windows_NT x64 10.0.{row}",
        "**Describe the fault:** {text}\n12:00:01.{row:03} the worker could not read the node",
    ]
    column = [pasted[row % 4].format(text=text, row=row) for row, text in enumerate(TEXTS)]
    plain, with_logs = (branchfit.discover(given, 4, pretrained="bundled") for given in (TEXTS, column))
    assert [(theme.name, theme.rows) for theme in with_logs] == [(theme.name, theme.rows) for theme in plain]


@pytest.mark.parametrize(
    "text", ["Waited 45mins!!\n£4.50 for 2\n10/10", "ok,thanks...bye\n- A&E", "送餐太慢了\n等了2小时", "a_1\nb_2"]
)
def test_hasty_lines_stay_and_so_does_a_text_that_is_all_code(text):
    assert without_templates([(text,)]) == [(text,)]


def test_a_row_of_dots_before_a_number_is_read_at_once():
    assert without_templates([("My receipt\nTotal" + "." * 200 + "12.50",)]) == [("My receipt",)]


def test_an_answer_that_fills_its_theme_names_it_and_is_its_first_example():
    largest = branchfit.discover([*TEXTS, *["Left blank"] * 200], 4, pretrained="bundled")[0]
    assert largest.name.lower().startswith("left blank") and largest.examples[0] == "Left blank"


def test_the_order_of_the_rows_does_not_matter():
    forward, backward = (branchfit.discover(column, 6, pretrained="bundled") for column in (TEXTS, TEXTS[::-1]))
    assert [(theme.name, theme.share) for theme in forward] == [(theme.name, theme.share) for theme in backward]
    assert len(forward) == 6


def test_the_command_counts_repeats_and_writes_classes_that_fit_takes(tmp_path, branchfit_cli):
    column = ["", *TEXTS, *[TEXTS[0].upper()] * 40]
    path, classes = texts_file(tmp_path, column), tmp_path / "classes.yaml"
    code, out, errors = branchfit_cli("discover", path, "-n", 4, "--out", classes, "--pretrained", "bundled")
    themes = list(map(json.loads, out.splitlines()))
    assert code == 0 and "warning" not in errors and themes[0]["name"] in errors
    assert [theme["share"] for theme in themes] == [0.4, 0.2, 0.2, 0.2]
    assert sorted(row for theme in themes for row in theme["rows"]) == list(range(1, 201))
    assert checked_classes(str(classes)) == {theme["name"]: ", ".join(theme["keywords"]) for theme in themes}
    code, *_ = branchfit_cli("fit", path, "--classes", classes, "--pretrained", "bundled", "--out", tmp_path / "run")
    assert code == 0 and set(branchfit.load(tmp_path / "run").predict(TEXTS)) == {theme["name"] for theme in themes}


@pytest.mark.parametrize(
    ("column", "arguments", "cause"),
    [
        (["same"] * 50, [], "need 10 different texts, and these have 1"),
        ([""] * 50, [], "need 10 different texts, and these have 0"),
        (TEXTS[:20], ["-n", 11], "ask for 10 at most"),
        (TEXTS, ["-n", 1], "-n"),
        (TEXTS, ["--text", "body"], "no column 'body'"),
        (TEXTS, ["--out", "texts.csv"], "is an input file"),
        (TEXTS, ["--out", "themes.csv"], "name a .yaml file"),
        ([f"{'word ' * 400}{number}" for number in range(12)], [], "these have 1"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, branchfit_cli, monkeypatch, column, arguments, cause):
    monkeypatch.chdir(tmp_path)
    code, out, errors = branchfit_cli("discover", texts_file(tmp_path, column), "--pretrained", "bundled", *arguments)
    assert code and not out and cause in errors.splitlines()[-1] and "Traceback" not in errors


def test_texts_with_no_words_still_get_distinct_names():
    themes = branchfit.discover([str(number * 7919) for number in range(30)], 3, pretrained="bundled")
    assert len({theme.name for theme in themes}) == 3


def test_an_encoder_that_cannot_read_the_texts_is_warned_of(caplog):
    branchfit.discover([f"Это {'очень ' * count}хороший фильм" for count in range(12)], pretrained="bundled")
    assert "the themes will mean little" in caplog.text


@pytest.mark.parametrize("n_clusters", [3, 12, 40])
def test_the_number_of_clusters_follows_the_vectors(n_clusters):
    random = np.random.default_rng(0)
    truth = np.arange(800) % n_clusters
    means = random.normal(size=(n_clusters, 64))[truth] + random.normal(size=(800, 64))
    clusters = Clustering(means.astype(np.float32), [np.zeros(1, np.int32)] * 800).clusters()
    assert clusters.max() + 1 == n_clusters and adjusted_mutual_info_score(truth, clusters) > 0.99


def named(*groups, segment=list):
    """By their words alone."""
    phrases = Phrases([(text,) for group in groups for text in group], segment, np.ones(sum(map(len, groups)), int))
    members = np.split(np.arange(len(phrases.texts)), np.cumsum(list(map(len, groups)))[:-1])
    return name_groups(phrases, members, lambda lists: [np.zeros(len(words), np.float32) for words in lists])


@pytest.mark.parametrize(
    ("first", "second", "names"),
    [
        ("How do I top up?", "What is the exchange rate?", ["top up", "exchange rate"]),
        ("Ich habe die Rechnung nicht.", "Ich habe das Paket nicht.", ["Rechnung", "Paket"]),
        ("यह एक किताब है", "यह एक गाड़ी है", ["किताब", "गाड़ी"]),
        ("我的快递呢", "我的发票呢", ["快递", "发票"]),
        ('<a href="https://a.example/b">refund</a> &amp; ann@a.example', "@bob my PIN", ["refund", "PIN"]),
    ],
)
def test_a_name_is_whole_words_with_no_stop_word_or_address(first, second, names):
    assert [naming.name for naming in named([first] * 3, [second] * 3)] == names


def test_groups_with_the_same_words_get_different_names():
    assert [naming.name for naming in named(["refund"] * 3, ["Refund"] * 3)] == ["refund", "refund 2"]


def test_a_group_is_unfit_only_if_it_is_passed_over_or_far_from_every_class():
    centres = normalize(np.array([[1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 1, 0], [0, 0, 0, 1]], np.float32))
    none = centres[:0]

    def unfit(labels_a_class, names=none, passed=none):
        classes = {"first": centres[[0] * labels_a_class], "second": centres[[1] * labels_a_class]}
        return unfit_groups(centres, [0.25] * 4, classes, names, passed)

    assert unfit(2) == [] and unfit(10) == [3]
    assert unfit(10, names=centres[3:]) == []
    assert unfit(2, passed=centres[[2, 2, 3, 0, 0]]) == [2]


@pytest.mark.hub
@pytest.mark.skipif(os.environ.get("BRANCHFIT_TEST_HUB") != "1", reason="set BRANCHFIT_TEST_HUB=1 to download models")
def test_chinese_themes_are_named_by_chinese_words():
    openings = ["", "请问", "你好，", "麻烦看一下，", "今天"]
    subjects = {"快递": ["还没有送到", "太慢了", "丢了", "到哪里了"], "密码": ["忘记了", "怎么修改", "不对", "被盗了"]}
    column = [f"{start}我的{word}{end}" for word, ends in subjects.items() for end in ends for start in openings]
    themes = sorted(branchfit.discover(column, 2), key=lambda theme: theme.rows)
    assert [theme.rows for theme in themes] == [list(range(20)), list(range(20, 40))]
    assert "快递" in themes[0].name and "密码" in themes[1].name
