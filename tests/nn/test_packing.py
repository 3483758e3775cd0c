import pytest
import torch
from support.encoder_zoo import pretrained, saved

from branchfit.nn.adapter import Adapter, AdapterLayout
from branchfit.nn.encoders import hub
from branchfit.nn.encoders.base import LayerSelection


@pytest.mark.parametrize("name", ["masked", "headless"])
def test_packed_texts_have_the_states_and_gradients_of_padded_ones(tmp_path_factory, monkeypatch, name):
    encoder = saved(pretrained(tmp_path_factory, name)).load().requires_grad_(False)
    encoder.frozen, draw = True, torch.Generator().manual_seed(0)
    adapter = Adapter(AdapterLayout(rank=2, targets=encoder.adapter_targets(LayerSelection((3,)))))
    mask = torch.arange(60) < torch.tensor([60, 4, 30, 9, 9, 17, 3])[:, None]
    ids, selection = torch.randint(5, 300, mask.shape, generator=draw), LayerSelection((1, 3), adapter=adapter)
    rows = []
    encoder.model.register_forward_pre_hook(lambda _, __, given: rows.append(len(given["input_ids"])), with_kwargs=True)

    def run():
        rows.clear()
        states = torch.stack(encoder(ids, mask, selection))
        return (states, torch.autograd.grad(states.sin().sum(), list(adapter.up))), sum(rows)

    packed, packed_rows = run()
    monkeypatch.setattr(hub, "first_position", lambda _: None)
    plain, plain_rows = run()
    torch.testing.assert_close(packed, plain, atol=1e-3, rtol=1e-4)
    assert packed_rows < plain_rows
