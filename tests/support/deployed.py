"""Models with random weights, and a real server for them on a thread."""

import threading
import time
from contextlib import contextmanager, nullcontext
from functools import cache

import httpx
import torch

from branchfit.features.compute import Compute
from branchfit.inference.model import Model
from branchfit.nn.encoders import build_encoder
from branchfit.nn.encoders.awd_lstm import AwdLstmSpec, PairSpec
from branchfit.nn.encoders.bilstm import BiLstmSpec
from branchfit.nn.readout import Readout
from branchfit.serving.http.app import create_app
from branchfit.serving.http.limits import Limits
from branchfit.serving.http.server import listen, server_for
from branchfit.serving.http.service import Service
from branchfit.serving.learning.store import FeedbackStore
from branchfit.serving.tokens import TokenFile
from branchfit.store.encoder import find_encoder, save_encoder
from branchfit.store.head import HeadDescription, SavedHead, head_path, save_head
from branchfit.text.sentencepiece import SentencePieceTokenizer
from support.runs import sample_rows

TEXTS = [*(text for text, _ in sample_rows()[:6]), "", "映画 🎬", "a text that outlasts a window, " * 40]
PATIENCE = 300


@cache
def _tokenizer():
    return SentencePieceTokenizer.train([text for text, _ in sample_rows()], 500, 20_000)


def _lstm(direction, embedding=12):
    return AwdLstmSpec(embedding=embedding, hidden=20, layers=3, direction=direction)


ENCODERS = {direction: _lstm(direction) for direction in ("forward", "backward", "both")} | {
    "pair": PairSpec(kind="pair", forward=_lstm("forward"), backward=_lstm("backward", embedding=8)),
    "bilstm": BiLstmSpec(kind="bilstm", embedding=12, hidden=10),
}


def random_encoder(folder, kind="forward", seed=0):
    """With weights large enough for the states to depend strongly on the text."""
    torch.manual_seed(seed)
    encoder = build_encoder(ENCODERS[kind], len(_tokenizer().vocabulary))
    for name, weight in encoder.named_parameters():
        weight.data *= 10 if name.endswith("embedding") else 1 if "_hh" in name else 3
    save_encoder(folder / "encoder", encoder, _tokenizer(), "random", None)
    return folder


def random_head(folder, name, labels=("neg", "pos"), seed=0, task="single_label", **described):
    torch.manual_seed(seed)
    encoder = find_encoder(folder)
    usual = {"text": ["text"], "label": ["label"], "layers": {"standardise": True}, "head": {"kind": "branching"}}
    fixed = {"encoder": encoder.fingerprint, "task": {"kind": task, "labels": labels}}
    description = HeadDescription.model_validate(usual | described | fixed)
    readout = Readout(description.layers, description.head, encoder.load().widths, len(labels), seed=seed)
    for weight in readout.parameters():
        weight.data *= 2
    for buffer in readout.buffers():
        if buffer.is_floating_point():
            buffer += torch.rand_like(buffer) / 2
    save_head(head_path(folder, name), SavedHead(description, readout))
    return head_path(folder, name)


def open_model(folder):
    return Model(folder, Compute.choose("cpu", "fp32"))


@contextmanager
def served(folder, token=None, tokens=None, default=None, learn=None, loopback=True, **limits):
    """Gives a client, whose `service` and `server` are the ones that it talks to."""
    model = open_model(folder)
    learning = FeedbackStore.open(learn, model.saved.fingerprint) if learn else nullcontext()
    with learning as store, listen("127.0.0.1", 0) as listener:
        service = Service(model, Limits(**limits), default, store)
        server = server_for(create_app(service, token, loopback, tokens and TokenFile(tokens)))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            # Without `verify`, each client would spend time on loading certificates that plain HTTP never uses.
            with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False) as client:
                client.service, client.server = service, server
                assert client.get("/health").json() == {"status": "ok"}
                yield client
        finally:
            server.should_exit = True
            thread.join(PATIENCE)
    assert not thread.is_alive()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
