"""The sampled loss and the gist loss."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from branchfit.data.corpus import Corpus
from branchfit.nn.losses.decoder import IGNORED
from branchfit.nn.losses.sampled import draw_chances, sampled_loss
from branchfit.nn.losses.topic import Continuation, TopicLoss
from branchfit.training.language.streams import Streams
from branchfit.training.language.topics import token_topics


def test_the_sampled_loss_is_exact_with_every_piece_and_near_with_a_fifth():
    torch.manual_seed(0)
    states, weight, bias = torch.randn(50, 8), torch.randn(1000, 8) / 4, -torch.arange(1.0, 1001).log()
    targets = bias.softmax(0).multinomial(50, replacement=True)
    exact = functional.cross_entropy(states @ weight.T + bias, targets, reduction="sum").item()
    assert sampled_loss(states, weight, bias, targets, torch.ones(1000)).item() == pytest.approx(exact, rel=1e-5)
    chances = draw_chances(bias, 200)
    assert chances.sum().item() == pytest.approx(200, rel=0.01)
    mean = np.mean([sampled_loss(states, weight, bias, targets, chances).item() for _ in range(20)])
    assert mean == pytest.approx(exact, rel=0.01)


def test_a_sequel_is_the_rest_of_the_document_that_the_window_ends_in():
    lengths = np.array([7, 7, 7])
    corpus = Corpus(np.arange(21, dtype=np.int32), lengths.cumsum() - lengths, lengths, np.arange(3, dtype=np.uint64))
    streams = Streams(corpus, 1, 5, ("forward",), seed=0)
    last = streams.batch(1, range(1))[0][0, 0, -1].item()
    own, later = streams.continuation(1, range(1))
    assert own.tolist() == [[False, False, True, True, True]]
    assert later[0, 0, :5].tolist() == [*range(last + 1, last + 5), IGNORED]
    assert set(later[later != IGNORED].tolist()) == set(range(last + 1, last + 5))


def test_the_gist_counts_a_piece_once_and_reads_only_its_own_document():
    torch.manual_seed(0)
    gist, states, embedding = (
        TopicLoss(4, torch.randn(9, 2)),
        torch.randn(1, 3, 4, requires_grad=True),
        torch.randn(9, 4),
    )
    own = torch.tensor([[False, True, True]])
    once, twice = (
        gist(states, embedding, Continuation(own, torch.tensor([[later]]))) for later in ([5, 0, IGNORED], [5, 0, 5])
    )
    assert once == twice > 0
    once.backward()
    assert states.grad[0].any(1).tolist() == [False, True, True]


def test_topics_tell_apart_pieces_that_never_meet():
    draw = np.random.default_rng(0)
    documents = [draw.choice(20, 8, replace=False) + 20 * (n % 3) for n in range(300)]
    lengths = np.full(300, 8)
    corpus = Corpus(np.concatenate(documents), lengths.cumsum() - lengths, lengths, np.arange(300, dtype=np.uint64))
    topics = token_topics(corpus, 60)
    of_documents = torch.stack([topics[document].mean(0) for document in documents])
    assert of_documents.mean(0).abs().max() < 1e-3 and (of_documents.std(0) - 1).abs().max() < 0.01
    nearest = torch.cdist(topics[:, :2], topics[:, :2]).topk(10, largest=False).indices
    assert (nearest // 20 == torch.arange(60)[:, None] // 20).all()
