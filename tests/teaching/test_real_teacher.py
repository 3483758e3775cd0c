"""The whole command against llama.cpp's server. The model is too small to be accurate, so this tests the protocol."""

import json
import os

import pytest
from support.llama_server import downloaded_model, llama_server, llama_server_program, write_gguf
from support.runs import write_csv

pytestmark = [
    pytest.mark.hub,
    pytest.mark.skipif(
        os.environ.get("BRANCHFIT_TEST_HUB") != "1", reason="set BRANCHFIT_TEST_HUB=1 to download models"
    ),
]

KEY = "the-key-of-the-tests"
LABELLED = [("What a wonderful day", "happy"), ("I feel so miserable", "sad")]
TEXTS = ["I love this", "My dog died", "We won the cup", "I cried all night", "Best party ever", "I lost my job"]
TOO_LONG = "It goes on and on. " * 200


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    program = llama_server_program()
    model = write_gguf(downloaded_model(), tmp_path_factory.mktemp("llama") / "model.gguf")
    with llama_server(program, model, KEY, context=512) as base:
        yield base
    model.unlink()


@pytest.mark.parametrize("task", ["single_label", "multi_label"])
def test_a_real_server_teaches_and_then_answers_in_a_cascade(url, task, tmp_path, branchfit_cli, monkeypatch):
    file = write_csv(tmp_path / "texts.csv", [*LABELLED, *((text, "") for text in [*TEXTS, TOO_LONG])])
    teacher = ["--teacher", url, "--teacher-model", "small"]
    fit = ["fit", file, "--task", task, *teacher, "--pretrained", "bundled", "--out", tmp_path / "run"]
    fit += ["trainer.max_steps=5", "baselines=[]", "save.report=false"]

    monkeypatch.setenv("BRANCHFIT_TEACHER_KEY", "another-key")
    code, _, errors = branchfit_cli(*fit)
    assert code == 1 and "refuses the key" in errors

    monkeypatch.setenv("BRANCHFIT_TEACHER_KEY", KEY)
    code, out, errors = branchfit_cli(*fit)
    assert code == 0 and "The teacher answered 6 of 7 texts" in out, errors
    assert "1 of 7 texts got no answer, as the prompt is past the model's context" in errors
    rows = map(json.loads, (tmp_path / "run/teacher/labels.jsonl").read_text().splitlines())
    assert {row["text"] for row in rows if row["label_origin"] == "model-labelled"} == set(TEXTS)

    # Whatever the teacher taught, the student is unsure of a text that its encoder cannot read.
    new = write_csv(tmp_path / "new.csv", [["The train leaves at noon"], ["请把盐递给我"]], ["text"])
    code, out, errors = branchfit_cli("predict", tmp_path / "run", new, *teacher, "--budget", 1)
    assert [json.loads(line)["source"] for line in out.splitlines()] == ["model", "teacher"], errors
