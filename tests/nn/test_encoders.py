"""The contract that every encoder keeps."""

import copy
import os

import pytest
import torch
from lightning_fabric.plugins.environments.lightning import find_free_network_port
from support.encoder_zoo import pretrained, saved
from support.runs import (
    SHORT_LM,
    assert_equal_weights,
    exit_codes,
    overrides,
    sample_rows,
    start_ranks,
    weights_after_each_phase,
)

import branchfit
from branchfit.data.batches import padded
from branchfit.nn.dropout import Dropouts
from branchfit.nn.encoders import ENCODERS
from branchfit.nn.encoders.base import LayerSelection
from branchfit.settings.compose import compose_settings
from branchfit.store.encoder import find_encoder, save_encoder
from branchfit.training import launch

NAMES = ["forward", "backward", "both", "bilstm", "pair", "masked", "causal"]
LANGUAGE_MODELS = ["backward", "both", "masked", "causal"]
# From no text to several windows of every encoder.
TEXTS = ["", "A fine film.", sample_rows()[0][0], " ".join(text for text, _ in sample_rows()[:25])]
GRADUAL = ["schedule=gradual", "schedule.epochs=1", "schedule.batch_size=6", "trainer.max_steps=4"]
GRADUAL += ["data.folds=null", "data.sample=20", "data.test_sample=4", "layers=mix"]


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    return {name: saved(pretrained(tmp_path_factory, name)) for name in NAMES}


@pytest.fixture(params=NAMES)
def stored(request, zoo):
    return zoo[request.param]


def batch(stored, texts=TEXTS):
    return padded(stored.tokenizer.encode([(text,) for text in texts]), torch.device("cpu"))


def every_layer(encoder):
    return LayerSelection(tuple(range(len(encoder.widths))))


def reached(encoder, ids, mask, reading, grad_tokens=None):
    """The parameters that the states' gradient reaches."""
    encoder.zero_grad()
    torch.manual_seed(0)
    layers = encoder(ids, mask, reading, grad_tokens)
    sum((layer * torch.randn_like(layer))[mask].sum() for layer in layers).backward()
    return {weight for weight in encoder.parameters() if weight.grad is not None}


def test_every_kind_is_here(zoo):
    assert {stored.manifest.encoder.kind for stored in zoo.values()} == ENCODERS.keys()


@torch.no_grad()
def test_states_depend_on_neither_batch_nor_padding(stored):
    encoder, (ids, mask) = stored.load(), batch(stored)
    assert ids.shape[1] > 300
    together = encoder(ids.masked_fill(~mask, 77), mask, every_layer(encoder))
    assert [tuple(layer.shape) for layer in together] == [(*ids.shape, width) for width in encoder.widths]
    assert all(layer.isfinite().all() and layer[mask].abs().sum(-1).min() > 0 for layer in together)
    for row, text in enumerate(TEXTS):
        for joint, alone in zip(together, encoder(*batch(stored, [text]), every_layer(encoder)), strict=True):
            torch.testing.assert_close(joint[row, mask[row]], alone[0], atol=1e-5, rtol=0)


@torch.no_grad()
def test_it_survives_saving_and_copying(stored, tmp_path):
    encoder = stored.load()
    for weight in encoder.parameters():
        weight.mul_(1.1)
    again = save_encoder(tmp_path, encoder, stored.tokenizer, "changed", None)
    assert again.fingerprint != stored.fingerprint
    assert again.tokenizer.fingerprint == stored.tokenizer.fingerprint
    expected = encoder(*batch(stored), every_layer(encoder))
    for twin in (again.load(), copy.deepcopy(encoder)):
        torch.testing.assert_close(twin(*batch(again), every_layer(encoder)), expected, atol=0, rtol=0)


def test_the_groups_hold_each_parameter_once(stored):
    encoder = stored.load()
    grouped = [weight for group in encoder.layer_groups() for weight in group]
    assert len(grouped) == len(set(grouped))
    assert set(grouped) == set(encoder.parameters())


def test_gradients_reach_the_layers_up_to_the_one_read_and_no_others(stored):
    encoder, (ids, mask) = stored.load(), batch(stored, TEXTS[:3])
    below = set()
    for layer in range(len(encoder.widths)):
        reading = LayerSelection((layer,))
        here = reached(encoder, ids, mask, reading)
        assert here > below
        assert here == {weight for group in encoder.groups_run(reading) for weight in group}
        assert all(weight.grad.any() for weight in here if weight.dim() > 1)
        below = here
    assert below == set(encoder.parameters())


@torch.no_grad()
def test_a_layer_is_the_same_whatever_else_is_read(stored):
    encoder, (ids, mask) = stored.load(), batch(stored, TEXTS[:3])
    for layer, expected in enumerate(encoder(ids, mask, every_layer(encoder))):
        torch.testing.assert_close(encoder(ids, mask, LayerSelection((layer,)))[0], expected, atol=0, rtol=0)


def test_the_gradient_cap_changes_gradients_and_no_state(stored):
    encoder, (ids, mask) = stored.load(), batch(stored, TEXTS[3:])
    reading, gradients = every_layer(encoder), []
    torch.testing.assert_close(encoder(ids, mask, reading, 30), encoder(ids, mask, reading), atol=1e-5, rtol=0)
    for cap in (30, None):
        reached(encoder, ids, mask, reading, cap)
        gradients.append(encoder.layer_groups()[0][0].grad.any(1).sum())
    assert 0 < gradients[0] < gradients[1]


@pytest.mark.parametrize("name", [name for name in NAMES if name != "causal"])
def test_dropout_acts_only_in_training_and_only_when_asked(zoo, name):
    encoder, (ids, mask) = zoo[name].load(), batch(zoo[name], TEXTS[:3])
    reading = LayerSelection((len(encoder.widths) - 1,))
    (plain,) = encoder(ids, mask, reading)
    torch.testing.assert_close(encoder.train()(ids, mask, reading)[0], plain)
    encoder.set_dropouts(Dropouts(input=0.5))
    assert not torch.allclose(encoder.train()(ids, mask, reading)[0], plain)
    torch.testing.assert_close(encoder.eval()(ids, mask, reading)[0], plain)


def _train_each(runs):
    phases = weights_after_each_phase()
    for out, port, arguments in runs:
        os.environ["MASTER_PORT"] = str(port)
        launch.train(compose_settings(overrides(f"out={out}", *arguments)))
        torch.save(phases, out.with_name(f"{out.name}-{os.environ['RANK']}.pt"))
        phases.clear()


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory, zoo):
    """One pair of processes trains them all, as starting it costs more than the runs do."""
    folder = tmp_path_factory.mktemp("ranks")
    finetune = ["stage=finetune", "schedule=finetune", "schedule.epochs=1", *SHORT_LM, "trainer.max_steps=2"]
    plans = [("classifier", NAMES, GRADUAL), ("finetune", LANGUAGE_MODELS, finetune)]
    runs = [
        (folder / f"{stage}-{name}", find_free_network_port(), [f"pretrained={zoo[name].folder}", *arguments])
        for stage, names, arguments in plans
        for name in names
    ]
    assert exit_codes(start_ranks(2, _train_each, runs), 600) == [0, 0]
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "name"), [*(("classifier", name) for name in NAMES), *(("finetune", name) for name in LANGUAGE_MODELS)]
)
def test_two_ranks_hold_equal_weights_after_every_phase(on_two_ranks, zoo, stage, name):
    first, second = (torch.load(on_two_ranks / f"{stage}-{name}-{rank}.pt") for rank in range(2))
    assert len(first) == {"classifier": 4, "finetune": 2}[stage]
    for mine, theirs in zip(first, second, strict=True):
        assert_equal_weights(mine, theirs)
    before, after = zoo[name].load(), find_encoder(on_two_ranks / f"{stage}-{name}").load()
    assert not any(
        torch.equal(old, new) for old, new in zip(before.parameters(), after.parameters(), strict=True) if old.dim() > 1
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_gradual_unfreezing_goes_from_the_top(on_two_ranks, zoo, name):
    encoder = zoo[name].load()
    keys = {weight: f"states.encoder.{key}" for key, weight in encoder.named_parameters()}
    moved = [
        [any(not torch.equal(phase[keys[weight]], weight) for weight in group) for group in encoder.layer_groups()]
        for phase in torch.load(on_two_ranks / f"classifier-{name}-0.pt")
    ]
    assert moved == [[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 1, 1], [1, 1, 1, 1]]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_saved_classifier_scores_a_text_alike_in_any_batch(on_two_ranks, name):
    model = branchfit.load(on_two_ranks / f"classifier-{name}", precision="fp32")
    together = model.predict_proba(TEXTS)
    assert len({*together[:, 0]}) == len(TEXTS)
    for text, expected in zip(TEXTS, together, strict=True):
        assert model.predict_proba([text])[0] == pytest.approx(expected, abs=1e-4)
