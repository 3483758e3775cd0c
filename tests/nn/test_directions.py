import numpy as np
import pytest
import torch
from support.encoder_zoo import pretrained, saved
from support.runs import SHORT_LM, TINY_ENCODER, metrics, train

from branchfit.data.corpus import Corpus
from branchfit.nn.encoders.awd_lstm import AwdLstm, AwdLstmSpec
from branchfit.nn.encoders.base import LayerSelection
from branchfit.settings.compose import compose_settings
from branchfit.store.encoder import find_encoder
from branchfit.training.language.objectives import NextToken
from branchfit.training.language.streams import Streams

LENGTH, LAYERS = 12, (0, 1, 2)


def dependence(encoder, cells=False):
    """For each layer, [token changed, token read, feature]: whether the state moved. Token 0 is the marker."""
    ids = torch.arange(20, 20 + LENGTH).repeat(LENGTH, 1)
    ids[range(1, LENGTH), range(1, LENGTH)] = 99
    ids = torch.nn.functional.pad(ids, (0, 3))
    with torch.no_grad():
        layers = encoder(ids, ids > 0, LayerSelection(LAYERS, cells))
    return [(layer[1:, 1:LENGTH] - layer[:1, 1:LENGTH]).abs() for layer in layers]


def assert_reads(moved, direction):
    moved = moved.amax(-1)
    unseen = moved.tril(-1) if direction == "forward" else moved.triu(1)
    assert unseen.max() < 1e-6
    assert moved.diagonal().min() > 1e-5
    assert moved.diagonal(1 if direction == "forward" else -1).min() > 1e-5


@pytest.mark.parametrize("cells", [False, True])
@pytest.mark.parametrize(
    ("name", "directions"),
    [
        ("forward", ["forward"]),
        ("backward", ["backward"]),
        ("both", ["forward", "backward"]),
        ("pair", ["forward", "backward"]),
    ],
)
def test_a_state_depends_only_on_its_own_side(tmp_path_factory, name, directions, cells):
    for layer in dependence(saved(pretrained(tmp_path_factory, name)).load(), cells):
        for moved, direction in zip(layer.chunk(len(directions), -1), directions, strict=True):
            assert_reads(moved, direction)


@torch.no_grad()
def test_a_causal_transformer_ignores_later_tokens_across_windows(tmp_path_factory):
    encoder = saved(pretrained(tmp_path_factory, "causal")).load()
    for moved in dependence(encoder):
        assert_reads(moved, "forward")
    ids = torch.randint(1, 400, (1, 150), generator=torch.Generator().manual_seed(0))
    (whole,) = encoder(ids, ids > 0, LayerSelection((3,)))
    for length in (5, 40, 41, 76, 149):
        (start,) = encoder(ids[:, :length], ids[:, :length] > 0, LayerSelection((3,)))
        torch.testing.assert_close(start, whole[:, :length], atol=1e-5, rtol=0)


@torch.no_grad()
def test_a_pair_is_its_two_models_token_by_token_in_either_order(tmp_path_factory):
    forward, backward = (pretrained(tmp_path_factory, name) for name in ("forward", "backward"))
    pair = saved(f"[{forward},{backward}]")
    assert saved(f"[{backward},{forward}]").fingerprint == pair.fingerprint
    ids = torch.tensor([[2, 30, 31, 32, 33], [2, 40, 41, 0, 0]])
    sides = [find_encoder(run).load()(ids, ids > 0, LayerSelection((2,)))[0] for run in (forward, backward)]
    assert torch.equal(pair.load()(ids, ids > 0, LayerSelection((2,)))[0], torch.cat(sides, -1))


def test_a_backward_stream_reverses_each_document_after_its_marker():
    corpus = Corpus(np.array([2, 5, 6, 7], np.int32), np.array([0]), np.array([4]), np.zeros(1, np.uint64))
    inputs, targets = Streams(corpus, 1, 4, ("forward", "backward"), 0).batch(0, range(1))
    assert inputs[:, 0].tolist() == [[2, 5, 6, 7], [2, 7, 6, 5]]
    assert targets[:, 0].tolist() == [[5, 6, 7, 2], [7, 6, 5, 2]]


@torch.no_grad()
def test_the_joint_loss_is_each_directions_own_through_one_embedding_and_decoder():
    torch.manual_seed(0)
    encoder = AwdLstm(AwdLstmSpec(embedding=8, hidden=12, layers=2, direction="both"), 50)
    encoder.embedding.mul_(30)
    schedule = compose_settings(["stage=pretrain", "data.train=x"]).schedule
    joint = NextToken(encoder, torch.randn(50), torch.zeros(50), schedule).eval()
    assert [tuple(weight.shape) for weight in joint.parameters() if len(weight) == 50] == [(50,), (50, 8)]
    text = torch.tensor([2, 11, 12, 13, 14, 15])
    ids = torch.stack([text, text.flip(0).roll(1)])[:, None]
    summed = joint(ids[..., :-1], ids[..., 1:], joint.initial_state(1)).summed
    # The classifier's states, which are shown above to see one side only.
    ahead, behind = encoder(text[None], text[None] > 0, LayerSelection((1,)))[0][0].chunk(2, -1)
    guessing = torch.cat([ahead[:-1], behind[[0, 5, 4, 3, 2]]])
    wanted = torch.cat([text[1:], text[1:].flip(0)])
    logits = guessing @ encoder.embedding.T + joint.bias
    torch.testing.assert_close(summed, torch.nn.functional.cross_entropy(logits, wanted, reduction="sum"))


def test_joint_training_learns_what_each_side_tells_and_no_more(tmp_path):
    """In "a x A", the capital follows from the first word and the reverse, but x is a throw of a die."""
    draw, keys, dice = np.random.default_rng(0), "abcd", "stuvwxyz"
    lines = [
        " ".join(f"{key} {draw.choice([*dice])} {key.upper()}" for key in draw.choice([*keys], 10)) for _ in range(400)
    ]
    (tmp_path / "text.txt").write_text("\n".join(lines))
    sizes = ["encoder.layers=1", "encoder.embedding=32", "schedule.batch_size=16", "schedule.window=31"]
    steps = ["trainer.max_steps=150", "schedule.lr=0.05", "schedule.drop_mult=0", "schedule.weight_decay=0"]
    steps += ["schedule.activation_penalty=0", "schedule.change_penalty=0"]
    text = f"data.train={tmp_path / 'text.txt'}"
    run = train(tmp_path / "run", "stage=pretrain", *TINY_ENCODER, text, *sizes, *steps, "direction=both")
    (ids,) = find_encoder(run).tokenizer.encode([(lines[0],)])
    entropy, without_memory = (10 * np.log(choices) / len(ids) for choices in (4 * 8, 4 * 8 * 2))
    # A leak either way would go below the entropy, and a direction that did not learn would reach the upper bound.
    assert 0.99 * entropy < metrics(run)["validation/loss"] < without_memory


@pytest.mark.parametrize("direction", ["backward", "both"])
def test_fine_tuning_keeps_the_direction(tmp_path, tmp_path_factory, direction):
    start = pretrained(tmp_path_factory, direction)
    run = train(tmp_path, "stage=finetune", f"pretrained={start}", *SHORT_LM, "trainer.max_steps=20")
    assert find_encoder(run).manifest.encoder.direction == direction
    assert metrics(run)["validation/perplexity_before"] == pytest.approx(metrics(start)["validation/perplexity"])
    assert metrics(run)["validation/perplexity"] < metrics(run)["validation/perplexity_before"]
