import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support.runs import TEST, metrics, sample_rows, train, write_csv

import branchfit
from branchfit.nn.encoders.awd_lstm import AwdLstm
from branchfit.text.sentencepiece import SentencePieceTokenizer

TEXTS = [*(text for text, _ in sample_rows(TEST)[:12]), "", "映画 🎬", "so very long " * 400]


@pytest.fixture
def model_copy(tmp_path, tiny_classifier):
    return shutil.copytree(tiny_classifier / "model", tmp_path / "moved (1)")


def test_scores_do_not_change_with_batch_padding_window_or_reload(monkeypatch, tiny_classifier, model_copy):
    model = branchfit.load(tiny_classifier, precision="fp32")
    together = model.predict_proba(TEXTS)
    assert np.ptp(together[:, 0]) > 0.01
    assert model.predict(TEXTS) == [model.labels[index] for index in together.argmax(1)]
    np.testing.assert_allclose(np.concatenate([model.predict_proba([text]) for text in TEXTS]), together, atol=1e-4)
    np.testing.assert_allclose(model.predict_proba(TEXTS[::-1])[::-1], together, atol=1e-4)
    np.testing.assert_array_equal(branchfit.load(model_copy, precision="fp32").predict_proba(TEXTS), together)
    monkeypatch.setattr(AwdLstm, "window", 7)
    np.testing.assert_allclose(model.predict_proba(TEXTS), together, atol=1e-4)


def test_no_texts_give_no_predictions(tiny_classifier):
    model = branchfit.load(tiny_classifier)
    assert (model.predict([]), model.predict_proba([]).shape) == ([], (0, 2))


@pytest.mark.parametrize(("texts", "message"), [("one text", "list of texts"), (["a", None], "text 1 is 'None'")])
def test_what_is_not_a_list_of_texts_is_refused(tiny_classifier, texts, message):
    with pytest.raises(branchfit.BranchFitError, match=message):
        branchfit.load(tiny_classifier).predict(texts)


def test_predict_prints_a_line_for_each_row_in_order(tmp_path, tiny_classifier, branchfit_cli):
    data = write_csv(tmp_path / "texts.csv", enumerate(TEXTS), ("id", "text"))
    code, out, _ = branchfit_cli("predict", tiny_classifier, data, "--precision", "fp32")
    predictions, model = (
        [json.loads(line) for line in out.splitlines()],
        branchfit.load(tiny_classifier, precision="fp32"),
    )
    assert code == 0
    assert [prediction["label"] for prediction in predictions] == model.predict(TEXTS)
    assert [p["probabilities"]["pos"] for p in predictions] == pytest.approx(model.predict_proba(TEXTS)[:, 1])
    assert branchfit_cli("predict", tiny_classifier, data, "--precision", "fp32", "--out", tmp_path / "o")[1] == ""
    assert (tmp_path / "o").read_text() == out


def test_predict_keeps_an_earlier_output_when_its_input_is_bad(tmp_path, tiny_classifier, branchfit_cli):
    data, out = write_csv(tmp_path / "bad.csv", [("a", "b", "c")]), tmp_path / "out.jsonl"
    out.write_text("earlier")
    assert branchfit_cli("predict", tiny_classifier, data, "--out", out)[0] == 1
    assert "an input file" in branchfit_cli("predict", tiny_classifier, data, "--out", data)[2]
    assert out.read_text() == "earlier"


def test_evaluate_agrees_with_the_run(tiny_classifier, branchfit_cli):
    scores = json.loads(branchfit_cli("evaluate", tiny_classifier, TEST, "--precision", "fp32")[1])
    assert scores == pytest.approx({key: metrics(tiny_classifier)[key] for key in scores})
    assert {"test/accuracy", "test/macro_f1", "test/average_precision", "test/rows"} <= set(scores)


def test_copying_a_file_in_adds_a_head(tmp_path, tiny_lm, model_copy, branchfit_cli):
    data = write_csv(tmp_path / "other.csv", [(text, len(text) % 3) for text, _ in sample_rows()], ("text", "../a b"))
    run = train(
        tmp_path / "run", f"pretrained={tiny_lm}", f"data.train={data}", "data.label=../a b", "save.encoder=false"
    )
    assert [path.name for path in (run / "model").rglob("*.*")] == ["%2E.%2Fa%20b.safetensors"]
    shutil.copytree(run / "model", model_copy, dirs_exist_ok=True)
    assert set(json.loads(branchfit_cli("predict", model_copy, TEST)[1].splitlines()[0])["heads"]) == {
        "label",
        "../a b",
    }
    assert branchfit.load(model_copy, head="../a b").labels == ["0", "1", "2"]
    with pytest.raises(branchfit.BranchFitError, match="2 heads"):
        branchfit.load(model_copy).predict(["text"])


@pytest.mark.parametrize(
    "name",
    ["heads/label.safetensors", "encoder/weights.safetensors", "encoder/tokenizer.model", "encoder/encoder.json"],
)
def test_a_truncated_file_is_named(model_copy, branchfit_cli, name):
    path = model_copy / name
    path.write_bytes(path.read_bytes()[:-50])
    code, out, error = branchfit_cli("predict", model_copy, TEST)
    assert (code, out, len(error.splitlines())) == (1, "", 1)
    assert f"{path} is truncated" in error


def test_a_mismatched_tokenizer_is_named(model_copy):
    SentencePieceTokenizer.train(TEXTS, 500, 10_000).save(model_copy / "encoder")
    with pytest.raises(branchfit.BranchFitError, match="not the tokenizer that this encoder was saved with"):
        branchfit.load(model_copy)


def test_a_head_of_another_encoder_is_named(tmp_path, tiny_lm, model_copy):
    other = train(tmp_path / "run", f"pretrained={tiny_lm}", "schedule=full", "trainer.max_steps=1")
    shutil.copy(other / "model/heads/label.safetensors", model_copy / "heads")
    with pytest.raises(branchfit.BranchFitError, match=r"label\.safetensors was trained on another encoder"):
        branchfit.load(model_copy)


def test_a_newer_format_is_named(model_copy):
    path = model_copy / "encoder/encoder.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99, "novelty": 1}))
    with pytest.raises(branchfit.BranchFitError, match=r"format 99.*upgrade"):
        branchfit.load(model_copy)


@pytest.mark.parametrize(("command", "texts"), [("predict", TEST), ("explain", "A fine film.")])
def test_predicting_and_explaining_import_nothing_of_training(tiny_classifier, command, texts):
    script = (
        "import sys; from branchfit.cli.app import app; app(sys.argv[1:], standalone_mode=False); print(*sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, command, tiny_classifier, texts], capture_output=True, text=True, check=True
    )
    imported = set(done.stdout.splitlines()[-1].split())
    assert "torch" in imported
    assert not imported & {"pytorch_lightning", "hydra", "datasets", "wandb", "sklearn", "torchmetrics", "transformers"}
