"""A text that the encoder cannot read gets an encoder that can, or is marked wherever its prediction goes."""

import csv
import json

import pytest
from support.deployed import served
from support.encoder_zoo import pretrained, saved
from support.exported import HUB_MODEL
from support.runs import sample_rows, train, warnings_of, write_csv
from support.tickets import ticket_file, tickets

import branchfit
from branchfit.core.planning.suitability import unsuited
from branchfit.runtime.legibility import why_unread
from branchfit.store.encoder import find_encoder
from branchfit.store.named import ENGLISH, MULTILINGUAL, encoder_for
from branchfit.text.sentencepiece import SentencePieceTokenizer

CHINESE, RUSSIAN, ARABIC = "送餐太慢了，饭都凉了", "Заказ пришёл поздно и уже остыл", "وصل الطلب متأخرا"
GERMAN = "Die Lieferung kam viel zu spät, und das Essen war schon kalt."
READ = ["The film was good.", "", "?! 123", "A naïve café – “good”", "The film was good, and the story 好 was as good"]


@pytest.fixture(scope="module", params=["bundled", "headless", "causal"])
def english(request, tmp_path_factory):
    """Vocabularies of pieces with bytes, of pieces with an unknown token, and of bytes."""
    return saved("bundled" if request.param == "bundled" else pretrained(tmp_path_factory, request.param)).tokenizer


@pytest.mark.parametrize(("text", "named"), [(CHINESE, "Chinese"), (RUSSIAN, "Cyrillic"), (f"Re: {ARABIC}", "Arabic")])
def test_an_english_encoder_cannot_read_another_script(english, text, named):
    assert named in why_unread(english, (text,))
    assert named in why_unread(english, ("a", text))


def test_it_reads_english_with_a_stray_character(english):
    assert [why_unread(english, (text,)) for text in READ] == [None] * len(READ)


def test_a_vocabulary_reads_the_script_that_it_was_made_from():
    tokenizer = SentencePieceTokenizer.train([f"{RUSSIAN} {number}" for number in range(20)], 400, 10_000)
    assert why_unread(tokenizer, (RUSSIAN,)) is None
    assert "Latin" in why_unread(tokenizer, ("The film was good",))


def test_emoji_are_unread_by_a_stored_model_and_read_by_a_new_one(tmp_path_factory):
    assert "emoji" in why_unread(find_encoder(HUB_MODEL).tokenizer, ("🤮🤮🤮",))
    assert why_unread(saved(pretrained(tmp_path_factory, "headless")).tokenizer, ("🤮🤮🤮",)) is None


@pytest.mark.parametrize("foreign", [CHINESE, "好吃", RUSSIAN, ARABIC, GERMAN])
@pytest.mark.parametrize(("count", "encoder"), [(1, ENGLISH), (4, MULTILINGUAL), (8, MULTILINGUAL)])
def test_a_few_rows_in_a_hundred_get_the_encoder_that_reads_them(foreign, count, encoder):
    english = [(text,) for text, _ in sample_rows()]
    minority = [(f"{foreign} {number}",) for number in range(count)]
    assert encoder_for(english[: 100 - count] + minority) == encoder
    assert encoder_for(english[: 100 - count] + minority, english * 10) == encoder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unread")
    data = write_csv(folder / "rows.csv", [*tickets(150), *[(f"{CHINESE} {n}", "delivery") for n in range(14)]])
    settings = ["head=hybrid", "trainer.max_steps=60", "baselines=[]", "save.report=true"]
    return train(
        folder / "run", f"pretrained={pretrained(tmp_path_factory, 'headless')}", f"data.train={data}", *settings
    )


def test_training_says_how_many_rows_go_unread(run):
    assert "cannot read 14 of 164 texts" in warnings_of(run)
    assert "cannot read 14 of 164 texts" in (run / "report.html").read_text(encoding="utf-8")


def test_a_minority_at_the_end_of_a_long_file_is_counted(tmp_path_factory):
    documents = [("the film was good",)] * 1840 + [(CHINESE,)] * 160
    assert "cannot read 80 of 1,000 texts" in unsuited(saved(pretrained(tmp_path_factory, "headless")), documents)


def test_predict_marks_them_by_default_and_for_review(run, tmp_path, branchfit_cli):
    """Like those in training, they are neither novel nor in doubt."""
    data = write_csv(tmp_path / "new.csv", [(f"{CHINESE} 7", ""), *tickets(20)])
    _, output, messages = branchfit_cli("predict", run, data)
    assert [json.loads(line).get("unread") for line in output.splitlines()] == [True] + [None] * 20
    assert "cannot read 1 of 21 texts" in " ".join(messages.split())

    branchfit_cli("predict", run, data, "--min-accuracy", "0.6", "--out", tmp_path / "scored.csv")
    with (tmp_path / "scored.csv").open(encoding="utf-8", newline="") as file:
        first, *others = csv.DictReader(file)
    assert (first["unread"], first["review"]) == ("True", "True") and float(first["novelty"]) < 1
    assert {row["unread"] for row in others} == {"False"} and "False" in {row["review"] for row in others}


def test_a_file_that_is_read_gets_no_warning(run, tmp_path, branchfit_cli):
    assert "cannot read" not in branchfit_cli("predict", run, ticket_file(tmp_path))[2]


def test_the_service_marks_them(run):
    body = {"texts": [f"{CHINESE} 7", "the film was late"]}
    with served(run / "model") as client:
        plain = client.post("/predict", json=body).json()["predictions"]
        reviewed = client.post("/predict", json=body | {"min_accuracy": 0.6}).json()["predictions"]
        explained = client.post("/explain", json=body).json()["explanations"]
        demo = client.post("/explain", json=body, headers={"Accept": "text/html"}).text
    assert [prediction.get("unread") for prediction in plain] == [True, None] and "review" not in plain[0]
    assert reviewed[0]["review"] and reviewed[0]["unread"]
    assert "Chinese characters" in explained[0]["notice"] and explained[1]["notice"] is None
    assert demo.count("Chinese characters") == 1


def test_evaluate_says_how_many_rows_are_guessed(run, tmp_path, branchfit_cli):
    data = write_csv(tmp_path / "test.csv", [(CHINESE, "delivery"), *tickets(20)])
    assert "cannot read 1 of 21 texts" in " ".join(branchfit_cli("evaluate", run, data)[2].split())


def test_python_warns_of_them_and_names_them(run):
    model = branchfit.load(run)
    texts = [f"{CHINESE} 7", *(text for text, _ in tickets(20))]
    for predict in (model.predict, model.predict_proba, model.predict_heads):
        with pytest.warns(UserWarning, match="cannot read 1 of 21 texts") as caught:
            predict(texts)
        assert caught[0].filename == __file__
    assert model.unread(texts).tolist() == [True] + [False] * 20
    review = model.needs_review(iter(texts), 0.6)
    assert review[0] and not review.all()


def test_an_explanation_says_so_on_its_page_and_in_the_terminal(run, branchfit_cli):
    assert "Chinese characters" in branchfit.load(run).explain(CHINESE).to_html()
    assert "Chinese characters" in " ".join(branchfit_cli("explain", run, CHINESE)[1].split())
