import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import yaml
from markdown_it import MarkdownIt
from support.deployed import TEXTS, random_encoder, random_head
from support.encoder_zoo import pretrained, saved
from support.exported import HUB_MODEL
from support.hub_stand_in import Repository, stand_in_hub
from support.leaks import made_up_rows
from support.runs import SHORT_LM, metrics, sample_rows, train, write_csv

import branchfit
from branchfit.errors import BranchFitError
from branchfit.files import shipped
from branchfit.store.encoder import find_encoder, save_encoder
from branchfit.store.hub.card import SharedHead, model_card


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    monkeypatch.setenv("BRANCHFIT_CACHE", str(tmp_path / "cache"))
    with stand_in_hub(monkeypatch, tmp_path / "downloads") as server:
        yield server


@pytest.fixture
def model(tmp_path):
    """On the bundled encoder, which holds no user's text."""
    shutil.copytree(shipped("data") / "encoder", tmp_path / "model/encoder")
    random_head(tmp_path / "model", "label")
    return tmp_path / "model"


def probabilities(location, head=None):
    return branchfit.load(location, head, precision="fp32").predict_proba(TEXTS)


def test_a_pushed_run_is_private_has_its_scores_and_loads_by_name(hub, tiny_classifier, tmp_path, branchfit_cli):
    code, printed, messages = branchfit_cli("push", tiny_classifier, "me/triage", "--with-text")
    repository = hub.repositories["me/triage"]
    assert (code, printed, repository.private) == (0, f"hf:me/triage@{repository.commit()}\n", True)
    assert "n-grams" not in messages
    # Nothing of the run's data or settings.
    assert {name.split("/")[0] for name in repository.files} == {".gitattributes", "README.md", "encoder", "heads"}
    scores, card = metrics(tiny_classifier), repository.files["README.md"].decode()
    assert f"| test | {scores['test/rows']:.0f} | `accuracy` | {scores['test/accuracy']:.4g} |" in card
    np.testing.assert_array_equal(probabilities("hf:me/triage"), probabilities(tiny_classifier))
    assert branchfit.load("hf:me/triage").novelty(TEXTS) == pytest.approx(
        branchfit.load(tiny_classifier).novelty(TEXTS)
    )
    (texts := tmp_path / "texts.txt").write_text("A warm film.\n")
    for command in ("predict", "explain"):
        assert branchfit_cli(command, "hf:me/triage", texts)[:2] == (
            0,
            branchfit_cli(command, tiny_classifier, texts)[1],
        )


def test_a_pushed_language_model_is_a_pretrained(tiny_lm, tmp_path, branchfit_cli):
    assert branchfit_cli("push", tiny_lm, "hf:me/language", "--with-text")[0] == 0
    run = train(tmp_path / "run", "pretrained=hf:me/language", "trainer.max_steps=2", "data.folds=null")
    assert find_encoder(run).fingerprint == find_encoder(tiny_lm).fingerprint
    assert saved("hf:me/language").has_decoder
    with pytest.raises(BranchFitError, match=r"leave out tokenizer\.prefix"):
        saved("hf:me/language", "tokenizer.prefix=query")


@pytest.mark.parametrize("task", ["single_label", "multi_label"])
def test_a_pushed_head_has_the_scores_and_cut_offs_of_its_own_answers(
    hub, tmp_path, tmp_path_factory, branchfit_cli, task
):
    rows = write_csv(tmp_path / "train.csv", made_up_rows(60))
    validation = write_csv(tmp_path / "validation.csv", made_up_rows(90, seed=1))
    data = [f"data.train={rows}", f"data.validation={validation}", f"task={task}"]
    encoder = pretrained(tmp_path_factory, "masked")
    run = train(tmp_path / "run", f"pretrained={encoder}", "head=hybrid", "baselines=[]", *data)
    assert "not measured" not in branchfit_cli("push", run, "me/model")[2]
    scores = json.loads(branchfit_cli("evaluate", "hf:me/model", validation, "--precision=fp32")[1])
    assert scores["test/average_precision"] != metrics(run)["validation/average_precision"]
    card = hub.repositories["me/model"].files["README.md"].decode()
    assert f"| validation | 90 | `average_precision` | {scores['test/average_precision']:.4g} |" in card
    pushed, whole = (branchfit.load(model)._head.summary.evidence for model in ("hf:me/model", run))
    assert pushed.cut_offs == whole.wordless.cut_offs != whole.cut_offs
    assert pushed.cut_offs


def test_a_head_that_was_not_measured_without_its_ngrams_promises_nothing_without_them(hub, tmp_path, branchfit_cli):
    run = shutil.copytree(HUB_MODEL, tmp_path / "run/model").parent
    (run / "metrics.json").write_text(json.dumps({"test/label/rows": 8, "test/label/accuracy": 0.625}))

    def push(*options):
        _, _, messages = branchfit_cli("push", run, "me/hybrid", "--head", "label", *options)
        files = hub.repositories["me/hybrid"].files
        [head] = [content for name, content in files.items() if name.startswith("heads/")]
        return messages, files["README.md"].decode(), safetensors.torch.load(head)

    messages, card, whole = push("--ngrams")
    assert "stayed behind" not in messages
    assert "holds n-grams" in card and "0.625" in card and len(whole["terms.keys"]) == 40
    messages, card, stripped = push()
    assert "Earlier revisions" in messages and "not measured as it is shared" in messages
    assert push("--with-text", "--no-ngrams")[2]["terms.keys"].numel() == 0
    assert "left out" in card and "holds n-grams" not in card and "0.625" not in card
    emptied = {name for name, tensor in stripped.items() if not tensor.equal(whole[name])}
    assert emptied == {"terms.keys", "terms.idf", "terms.ngram_weight"}
    assert not any(stripped[name].numel() for name in emptied)
    assert 0 < np.abs(probabilities("hf:me/hybrid") - probabilities(HUB_MODEL, "label")).max() < 1
    assert branchfit.load(HUB_MODEL, "label")._head.summary.evidence.cut_offs
    with pytest.warns(UserWarning, match="not measured on held-out rows"):
        assert branchfit.load("hf:me/hybrid").needs_review(TEXTS, 0.1).all()


def test_a_hub_model_that_was_trained_further_is_refused_under_any_name(hub, tmp_path, tmp_path_factory, branchfit_cli):
    location = pretrained(tmp_path_factory, "masked")
    renamed = train(tmp_path / "renamed", "stage=finetune", f"pretrained={location}", *SHORT_LM, "save.name=mine")
    # As release 0.2 wrote it.
    base = saved(location)
    save_encoder(tmp_path / "older/encoder", base.load(), base.tokenizer, "owner/base@1234567, fine-tuned", None)
    for trained in (renamed, tmp_path / "older"):
        code, _, error = branchfit_cli("push", trained, "me/model", "--ngrams")
        assert (code, hub.received) == (1, []) and "add --with-text" in error
    assert branchfit_cli("push", renamed, "me/model", "--with-text")[0] == 0
    assert b"The encoder reveals words" in hub.repositories["me/model"].files["README.md"]


def test_a_summary_of_many_single_rows_stays_behind(hub, tmp_path, tmp_path_factory, branchfit_cli):
    rows = [(text, f"class {index}") for index, (text, _) in enumerate(sample_rows()[:6])]
    data = [f"data.train={write_csv(tmp_path / 'rows.csv', rows)}", "data.holdout=0", "data.folds=null"]
    run = train(tmp_path / "run", f"pretrained={pretrained(tmp_path_factory, 'masked')}", *data)
    assert "summary stayed behind" in branchfit_cli("push", run, "me/model")[2]
    files = hub.repositories["me/model"].files
    assert b"summary." not in files["heads/label.safetensors"] and b"cannot review" in files["README.md"]
    np.testing.assert_array_equal(probabilities("hf:me/model"), probabilities(run))


def test_a_new_push_replaces_the_heads_and_an_old_revision_still_loads(hub, model, tmp_path, branchfit_cli):
    first = branchfit_cli("push", model, "me/model")[1].strip()
    assert branchfit.load("hf:me/model").heads == ["label"]
    random_head(other := random_encoder(tmp_path / "other", seed=1), "Żółw/50%")
    branchfit_cli("push", other, "me/model", "--with-text")
    assert branchfit.load("hf:me/model").heads == ["Żółw/50%"]
    np.testing.assert_array_equal(probabilities(first), probabilities(model))
    hub.refuses = "."
    np.testing.assert_array_equal(probabilities("hf:me/model"), probabilities(other))


def test_a_download_that_broke_off_is_not_taken_for_the_model(hub, model, branchfit_cli):
    random_head(model, "second")
    branchfit_cli("push", model, "me/model")
    for hub.refuses in ("second", "."):
        with pytest.raises(BranchFitError, match="cannot download hf:me/model"):
            branchfit.load("hf:me/model")
    hub.refuses = None
    assert branchfit.load("hf:me/model").heads == ["label", "second"]


def test_only_what_is_asked_to_be_public_is(hub, model, monkeypatch, branchfit_cli):
    branchfit_cli("push", model, "me/closed")
    assert "stays so" in branchfit_cli("push", model, "me/closed", "--public")[2]
    assert "is public" in branchfit_cli("push", model, "me/open", "--public")[2]
    code, _, error = branchfit_cli("push", model, "me/open")
    assert (code, len(hub.repositories["me/open"].commits)) == (1, 2) and "add --public" in error
    monkeypatch.setenv("HF_TOKEN", "hf_another")
    assert branchfit.load("hf:me/open").labels == ["neg", "pos"]
    with pytest.raises(BranchFitError, match="hf auth login"):
        branchfit.load("hf:me/closed")


def test_mistakes_get_one_line(hub, model, monkeypatch, branchfit_cli):
    hub.repositories["me/bert"] = Repository(True, {"1" * 40: {"config.json": b"{}", "README.md": b"Mine"}})

    def refused(*arguments):
        code, printed, error = branchfit_cli(*arguments)
        assert (code, printed, len(error.splitlines())) == (1, "", 1), error
        return error

    for name in ("triage", "me/triage@v1", "me/../x", "me/a b"):
        assert "write owner/name" in refused("push", model, name)
    assert "no head 'other'" in refused("push", model, "me/new", "--head", "other")
    assert "something other than" in refused("push", model, "me/bert")
    assert "--pretrained hf:me/bert" in refused("predict", "hf:me/bert", "-")
    for location in ("hf:me/new", "hf:me/a--b"):
        assert f"does not serve {location}" in refused("predict", location, "-")
    hub.refuses = "/commit/"
    assert "HTTP 400, out of order" in branchfit_cli("push", model, "me/new")[2].splitlines()[-1]
    monkeypatch.setenv("HF_TOKEN", "hf_another")
    assert "hf auth login" in refused("push", model, "me/newer")
    assert [len(own.commits) for own in hub.repositories.values()] == [1, 1]


def test_users_text_stays_text_on_the_card(tmp_path):
    labels = [
        "<script>x</script>",
        "a\n```\n# b",
        "\n---\nlicense: mit",
        "[c](http://d) | *e*",
        "\u2028```\u202e",
        "映画",
    ]
    random_head(random_encoder(tmp_path), "```", labels, text=["<b>"])
    heads = {"```": SharedHead(branchfit.load(tmp_path)._head, {})}
    card = model_card("me/name", "owner/base@1234567, <i>\n```", True, heads)
    _, front, body = card.split("---\n", 2)
    assert yaml.safe_load(front).keys() == {"library_name", "pipeline_tag", "tags", "base_model"}
    assert yaml.safe_load(front)["base_model"] == "owner/base"
    parts = MarkdownIt().parse(body)
    described = json.loads(parts[-1].content)
    assert (described["name"], described["labels"], described["text columns"]) == ("```", labels, ["<b>"])
    assert not any("<" in part.content for part in parts if part.type != "fence")
    assert "映画" in card and all(line.isprintable() for line in card.split("\n"))
