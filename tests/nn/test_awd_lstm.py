import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional

from branchfit.nn.dropout import Dropouts, locked_dropout
from branchfit.nn.encoders.awd_lstm import AwdLstm, AwdLstmSpec
from branchfit.nn.encoders.base import LayerSelection
from branchfit.nn.losses.decoder import decoder_loss
from branchfit.settings.compose import compose_settings
from branchfit.training.language.objectives import NextToken

EVERY_LAYER = LayerSelection((0, 1, 2))


@pytest.fixture
def encoder():
    torch.manual_seed(0)
    return AwdLstm(AwdLstmSpec(embedding=8, hidden=12, layers=3), 50).eval()


@pytest.fixture
def ids():
    return torch.randint(50, (3, 23), generator=torch.Generator().manual_seed(1))


def whole(ids):
    return torch.ones_like(ids, dtype=torch.bool)


def objective(encoder, *overrides):
    schedule = compose_settings(["stage=pretrain", "data.train=x", *overrides]).schedule
    return NextToken(encoder, torch.randn(50), torch.zeros(50), schedule)


def test_full_size_is_the_papers():
    spec = compose_settings(["encoder=awd_lstm"]).encoder
    with torch.device("meta"):
        encoder = AwdLstm(spec, 1000)
    assert encoder.widths == [1152, 1152, 400]
    counts = [sum(weight.numel() for weight in group) for group in encoder.layer_groups()]
    assert counts == [400_000, 7_160_832, 10_626_048, 2_486_400]


def test_without_dropout_it_is_plain_stacked_lstms(encoder, ids):
    expected = encoder.embedding[ids]
    for layer, states in zip(encoder.lstms[0].layers, encoder(ids, whole(ids), EVERY_LAYER), strict=True):
        plain = nn.LSTM(expected.shape[-1], layer.width, batch_first=True)
        plain.load_state_dict({f"{name}_l0": weight for name, weight in layer.state_dict().items()})
        expected, _ = plain(expected)
        torch.testing.assert_close(states, expected, atol=1e-6, rtol=0)


def test_cell_states_are_those_of_a_stepped_lstm(encoder, ids):
    encoder.window = 7
    layer = encoder.lstms[0].layers[0]
    plain = nn.LSTMCell(8, 12)
    plain.load_state_dict(layer.state_dict())
    state, cells = None, []
    for inputs in encoder.embedding[ids].unbind(1):
        state = plain(inputs, state)
        cells.append(state[1].tanh())
    (states,) = encoder(ids, whole(ids), LayerSelection((0,), cells=True))
    torch.testing.assert_close(states, torch.stack(cells, 1), atol=1e-6, rtol=0)


@pytest.mark.parametrize("window", [1, 5, 22])
def test_windows_carry_the_state(encoder, ids, window):
    expected = encoder(ids, whole(ids), EVERY_LAYER)
    encoder.window = window
    torch.testing.assert_close(encoder(ids, whole(ids), EVERY_LAYER), expected, atol=1e-6, rtol=0)


def test_gradients_stop_at_the_cap_and_states_do_not(encoder):
    encoder.window = 5
    ids = torch.arange(20)[None]
    (states,) = encoder(ids, whole(ids), LayerSelection((2,)), grad_tokens=10)
    states.sum().backward()
    assert states.shape == (1, 20, 8)
    assert encoder.embedding.grad.abs().sum(1).nonzero().flatten().tolist() == list(range(10))


@pytest.mark.parametrize("name", Dropouts.model_fields)
def test_each_dropout_acts_in_training_only(encoder, ids, name):
    model = objective(encoder)

    def loss():
        return model(ids[None, :, :-1], ids[None, :, 1:], model.initial_state(3)).summed.item()

    plain = loss()
    encoder.set_dropouts(Dropouts(**{name: 0.5}))
    model.eval()
    assert loss() == plain
    model.train()
    assert len({plain, loss(), loss()}) == 3


def test_locked_dropout_has_one_mask_for_all_tokens():
    torch.manual_seed(0)
    dropped = locked_dropout(torch.ones(4, 9, 30), 0.5, training=True)
    assert set(dropped.unique().tolist()) == {0, 2}
    assert (dropped == dropped[:, :1]).all()


def test_embedding_dropout_drops_whole_rows(encoder):
    encoder.train().set_dropouts(Dropouts(embedding=0.5))
    first, second = encoder.embed(torch.arange(50).repeat(2, 1), encoder.embedding)
    assert torch.equal(first, second)
    assert set((first / encoder.embedding).round().mean(1).tolist()) == {0, 2}


@pytest.mark.filterwarnings("error")
@pytest.mark.filterwarnings("error")
def test_weight_dropout_reaches_the_raw_matrix_and_survives_copying(encoder, ids):
    encoder.train().set_dropouts(Dropouts(weight=0.5))
    encoder(ids, whole(ids), LayerSelection((2,)))[0].sum().backward()
    assert 0.4 < (encoder.lstms[0].layers[1].weight_hh.grad == 0).float().mean() < 0.6
    twin = copy.deepcopy(encoder).double().float()
    torch.save(twin.state_dict(), stored := io.BytesIO())
    stored.seek(0)
    twin.load_state_dict(torch.load(stored))
    torch.testing.assert_close(twin.eval()(ids, whole(ids), EVERY_LAYER), encoder.eval()(ids, whole(ids), EVERY_LAYER))


def test_the_loss_is_tied_and_has_both_penalties(encoder, ids):
    model = objective(encoder).eval()
    result = model(ids[None, :, :-1], ids[None, :, 1:], model.initial_state(3))
    (top,) = encoder(ids[:, :-1], whole(ids[:, :-1]), LayerSelection((2,)))
    logits = top @ encoder.embedding.T + model.bias
    torch.testing.assert_close(result.summed / result.targets, functional.cross_entropy(logits.mT, ids[:, 1:]))
    torch.testing.assert_close(result.penalty, 2 * (top**2).mean() + ((top[:, 1:] - top[:, :-1]) ** 2).mean())


def test_the_state_is_carried_between_windows_without_its_gradient(encoder, ids):
    model = objective(encoder).eval()
    first = model(ids[None, :, :10], ids[None, :, 1:11], model.initial_state(3))
    second = model(ids[None, :, 10:-1], ids[None, :, 11:], first.state)
    at_once = model(ids[None, :, :-1], ids[None, :, 1:], model.initial_state(3))
    torch.testing.assert_close(first.summed + second.summed, at_once.summed)
    assert not any(part.requires_grad for part in first.state)


def test_the_chunked_loss_has_the_plain_gradients():
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((1300, 8), (50, 8), (50,))]
    targets = torch.randint(50, (1300,))
    plain = functional.cross_entropy(functional.linear(*inputs), targets)
    chunked = decoder_loss(*inputs, targets) / 1300
    torch.testing.assert_close(chunked, plain)
    torch.testing.assert_close(torch.autograd.grad(chunked, inputs), torch.autograd.grad(plain, inputs))
