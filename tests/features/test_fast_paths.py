"""A fast path gives what the plain one does."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.encoder_zoo import pretrained
from support.runs import ROOT, TEST, metrics, sample_rows, train

import branchfit
from branchfit.data.batches import RowSampler, length_mask, length_places, padded
from branchfit.features.compute import Compute
from branchfit.inference.model import Model
from branchfit.nn.dropout import locked_dropout
from branchfit.nn.encoders import segments
from branchfit.nn.encoders.awd_lstm import AwdLstm, AwdLstmSpec
from branchfit.nn.encoders.base import LayerSelection
from branchfit.nn.encoders.bilstm import BiLstm, BiLstmSpec
from branchfit.nn.encoders.int8 import try_int8, use_int8
from branchfit.nn.heads.branching import Branching, BranchingSpec
from branchfit.nn.kernels.int8 import quantised
from branchfit.serving.engine.jobs import Job, Text, respond
from branchfit.serving.engine.readers import reader_for

needs_int8 = pytest.mark.skipif(not Compute.choose("cpu").tries_int8, reason="int8 needs an x86 CPU with AVX2")
TEXTS = [*(text for text, _ in sample_rows(TEST)[:10]), "", "映画 🎬", " ".join(text for text, _ in sample_rows()[:30])]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("fast"), "trainer.precision=auto", "trainer.max_steps=null", "baselines=[]")


def lstm(kind, strength):
    torch.manual_seed(0)
    if kind == "bilstm":
        encoder = BiLstm(BiLstmSpec(kind="bilstm", embedding=15, hidden=21, layers=2), 50)
    else:
        encoder = AwdLstm(AwdLstmSpec(embedding=15, hidden=21, layers=2, direction=kind), 50)
    for name, weight in encoder.state_dict().items():
        weight *= strength if name == "embedding" or "weight_ih" in name else 1
    return encoder.eval()


def random_batch(lengths):
    random = np.random.default_rng(0)
    return padded([random.integers(50, size=length) for length in lengths], torch.device("cpu"))


@given(st.lists(st.integers(1, 700), min_size=1, max_size=40), st.integers(1, 300))
def test_stretches_cover_every_token_once_and_stay_in_their_windows(lengths, window):
    mask, reached = length_mask(lengths), 0
    for start, size, rows in segments.segments(mask, window):
        assert start == reached and start // window == (start + size - 1) // window
        assert not mask[rows:, start:].any()
        reached += size
    assert reached == max(lengths)


def test_a_long_text_does_not_drag_short_ones_along():
    lengths = [2000, *range(230, 0, -10)]
    assert sum(size * rows for _, size, rows in segments.segments(length_mask(lengths), 256)) < 1.2 * sum(lengths)


@pytest.mark.parametrize("kind", ["both", "bilstm"])
def test_skipping_padding_changes_no_gradient(monkeypatch, kind):
    def gradients(most_padding):
        monkeypatch.setattr(segments, "_MOST_PADDING", most_padding)
        encoder, (ids, mask) = lstm(kind, 4), random_batch([300, 70, 33, 40, 1])
        encoder(ids, mask, LayerSelection((1,)))[0][mask].square().sum().backward()
        return [weight.grad for weight in encoder.parameters()]

    torch.testing.assert_close(gradients(0), gradients(10**6), atol=1e-3, rtol=1e-4)


def test_steps_of_like_lengths_keep_the_classes_mixed_where_length_tells_them_apart():
    lengths, classes = np.arange(480), ["short"] * 360 + ["long"] * 120
    sampler = RowSampler(480, 24, 0, length_places(lengths, classes))
    first, second = ([np.array(sampler.rows(epoch * 20 + step)) for step in range(20)] for epoch in (0, 1))
    assert sorted(np.concatenate(first)) == list(range(480))
    assert all(1 <= (rows >= 360).sum() <= 13 and np.ptp(rows[rows < 360]) < 72 for rows in first)
    assert not {frozenset(rows) for rows in first} & {frozenset(rows) for rows in second}


@pytest.mark.parametrize("inputs", [1, 7, 64])
def test_no_two_neighbouring_weights_can_saturate(inputs):
    weight = torch.randn(200, inputs, generator=torch.Generator().manual_seed(0))
    integers, scales = quantised(weight)
    pairs = torch.nn.functional.pad(integers.int(), (0, inputs % 2)).unflatten(1, (-1, 2))
    assert 255 * max(pairs.clamp(min=0).sum(2).max(), -pairs.clamp(max=0).sum(2).min()) < 2**15
    assert ((integers * scales[:, None] - weight).abs() <= 0.501 * scales[:, None]).all()


@needs_int8
@pytest.mark.parametrize("kind", ["forward", "both", "bilstm"])
@pytest.mark.parametrize("cells", [False, True])
def test_int8_states_are_near_and_depend_on_no_batch(kind, cells):
    encoder, reading = lstm(kind, 4).requires_grad_(False), LayerSelection((0, 1), cells)
    ids, mask = random_batch([300, 9, 40])
    exact = torch.cat(encoder(ids, mask, reading), -1)[mask]
    use_int8(encoder)
    fast = torch.cat(encoder(ids, mask, reading), -1)
    assert 0 < (fast[mask] - exact).norm() < 0.03 * exact.norm()
    alone = torch.cat(encoder(ids[2:, :40], mask[2:, :40], reading), -1)
    torch.testing.assert_close(alone[0], fast[2, :40], atol=1e-6, rtol=0)


@needs_int8
def test_an_encoder_with_tiny_states_stays_in_floats():
    strong, weak = (lstm("forward", strength).requires_grad_(False) for strength in (6, 0.5))
    before = weak(*random_batch([20]), LayerSelection((1,)))
    assert try_int8(strong, 50) and not try_int8(weak, 50)
    assert torch.equal(weak(*random_batch([20]), LayerSelection((1,)))[0], before[0])


@needs_int8
def test_the_default_is_int8_and_keeps_fp32s_answers_in_any_batch(run):
    assert Model(run, Compute.choose("cpu")).compute.precision == "int8"
    fast, exact = branchfit.load(run, device="cpu"), branchfit.load(run, precision="fp32")
    texts = [text for text, _ in sample_rows() + sample_rows(TEST)]
    assert np.mean(np.equal(fast.predict(texts), exact.predict(texts))) >= 0.995
    together = fast.predict_proba(TEXTS)
    assert 0 < np.abs(together - exact.predict_proba(TEXTS)).max() < 0.03
    np.testing.assert_allclose(np.concatenate([fast.predict_proba([text]) for text in TEXTS]), together, atol=1e-5)


@pytest.mark.parametrize("precision", ["bf16", pytest.param("int8", marks=needs_int8)])
def test_explanations_add_up(run, precision):
    explanation = branchfit.load(run, device="cpu", precision=precision).explain(TEXTS[-1])
    summed = explanation.bias["pos"] + sum(token.contributions["pos"] for token in explanation.tokens)
    assert summed == pytest.approx(explanation.logits["pos"], abs=1e-4)


@needs_int8
def test_the_service_reads_as_predict_does(run):
    model = Model(run, Compute.choose("cpu"))
    heads, documents, reader = model.load_heads(), [(text,) for text in TEXTS], reader_for(model)
    job = Job(heads, documents, model.tokenizer.encode(documents))
    batch = [Text(job, index) for index in range(len(TEXTS))]
    while batch:
        respond(whole := reader.advance(batch), reader.widths)
        batch = [text for text in batch if text not in whole]
    served = [row["label"]["probabilities"]["pos"] for row in job.result.result(0)]
    assert served == pytest.approx(model.logits(documents, heads)["label"].softmax(1)[:, 1].tolist(), abs=1e-5)


def test_a_runs_scores_are_those_of_predict_by_default(tmp_path, run, branchfit_cli):
    unfrozen = train(tmp_path, "trainer.precision=auto", "schedule=gradual", "trainer.max_steps=2", "baselines=[]")
    for folder in (run, unfrozen):
        scores = json.loads(branchfit_cli("evaluate", folder, TEST, "--device", "cpu")[1])
        key = "test/calibration_error"
        assert scores[key] == pytest.approx(
            metrics(folder)[key], abs=1e-5 if Compute.choose("cpu").tries_int8 else 0.02
        )


@needs_int8
def test_int8_is_refused_where_it_cannot_serve(tmp_path, tmp_path_factory):
    for arguments, message in (
        (["schedule=gradual"], "no gradients"),
        ([f"pretrained={pretrained(tmp_path_factory, 'causal')}"], "is for LSTMs"),
    ):
        with pytest.raises(branchfit.BranchFitError, match=message):
            train(tmp_path, "trainer.precision=int8", *arguments)


@pytest.mark.parametrize(
    ("capability", "bf16", "expected"),
    [("DEFAULT", False, ("fp32", False)), ("AVX2", False, ("fp32", True)), ("AVX512", True, ("bf16", True))],
)
def test_a_cpu_gets_only_what_it_has_instructions_for(monkeypatch, capability, bf16, expected):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bf16)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "AMD EPYC"})
    chosen = Compute.choose("cpu")
    assert (chosen.precision, chosen.tries_int8) == expected


@needs_int8
def test_onnx_runtime_is_told_to_report_nothing_before_it_starts(tmp_path, run):
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("ORT_", "XDG_"))}
    script = (
        "import os, sys, branchfit\n"
        "def check(event, arguments):\n"
        "    if event == 'import' and arguments[0].startswith('onnxruntime'):\n"
        "        assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'\n"
        "sys.addaudithook(check)\n"
        "branchfit.load(sys.argv[1], device='cpu').predict(['a'])\n"
        "assert 'onnxruntime' in sys.modules and 'onnx' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", script, run], env=environment | {"HOME": str(tmp_path)}, check=True, cwd=ROOT)
    assert not list(tmp_path.iterdir())


def test_a_loaded_model_can_be_pickled(run):
    model = branchfit.load(run, device="cpu")
    np.testing.assert_array_equal(model.predict_proba(TEXTS), pickle.loads(pickle.dumps(model)).predict_proba(TEXTS))


@pytest.mark.skipif(sys.platform != "linux", reason="servers fork on Linux")
def test_a_forked_child_ends_cleanly(run):
    script = (
        "import os, signal, sys, torch, branchfit\n"
        "torch.set_num_threads(4)\n"
        "model = branchfit.load(sys.argv[1], device='cpu')\n"
        "before = model.predict(['Fine.'])\n"
        "if child := os.fork():\n"
        "    sys.exit(os.waitpid(child, 0)[1] != 0 or model.predict(['Fine.']) != before)\n"
        "signal.alarm(120)\n"
        "torch.set_num_threads(1)\n"
        "sys.exit(model.predict(['Fine.']) != before)\n"
    )
    subprocess.run([sys.executable, "-c", script, run], check=True)


def test_help_imports_no_torch():
    script = "import sys, branchfit.cli.app; assert not {'torch', 'numpy', 'pydantic'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("widths", [{}, {"att": (), "agg": (3,)}, {"agg": (), "last_token": True}])
def test_a_heads_dropout_is_the_same_on_its_weights_as_on_the_states(widths):
    torch.manual_seed(0)
    head = Branching(BranchingSpec(att_dropout=0.3, agg_dropout=0.2, **widths), 12, 2)
    torch.nn.init.normal_(list(head.att.parameters())[-1])
    # Long enough for the masks to be folded into the first layers.
    states, mask = torch.randn(3, 200, 12), length_mask([200, 120, 7])
    torch.manual_seed(1)
    pooled = head.pool(states, mask)

    torch.manual_seed(1)
    for_att, for_agg = (locked_dropout(states, rate, training=True) for rate in (0.3, 0.2))
    weights = head.att(for_att).mT.masked_fill(~mask[:, None], -torch.inf).softmax(-1)
    averaged = (weights @ head.agg(for_agg))[:, 0]
    torch.testing.assert_close(pooled.weights, weights)
    torch.testing.assert_close(pooled.vector[:, : averaged.shape[1]], averaged)
    assert not torch.allclose(weights, head.eval().pool(states, mask).weights, atol=1e-3)


@pytest.mark.parametrize(("amx", "precision"), [(True, "bf16"), (False, "fp32")])
def test_a_xeon_takes_bf16_only_with_amx(monkeypatch, amx, precision):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "Intel Xeon"})
    assert Compute.choose("cpu").precision == precision
