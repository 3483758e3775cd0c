import pytest
from support import SHORT_LM, TINY_ENCODER, assert_equal_weights, metrics, weights_by_rank


@pytest.mark.parametrize(
    ("arguments", "phases"),
    [
        (["stage=pretrain", *TINY_ENCODER, *SHORT_LM], 1),
        (["stage=finetune", *SHORT_LM, "schedule.epochs=1"], 2),
        (["head=branching"], 1),
        (["head=branching", "schedule=gradual", "schedule.epochs=1"], 4),
        (["head=concat", "schedule=gradual", "schedule.epochs=1"], 4),
    ],
    ids=["pretrain", "finetune", "head_only", "gradual", "gradual_concat"],
)
def test_two_ranks_hold_equal_weights_after_every_phase(tmp_path, tiny_lm, arguments, phases):
    start = [] if "stage=pretrain" in arguments else [f"pretrained={tiny_lm}"]
    first, second = weights_by_rank(tmp_path / "run", *start, *arguments)
    assert len(first) == phases
    for mine, theirs in zip(first, second, strict=True):
        assert_equal_weights(mine, theirs)
    assert metrics(tmp_path / "run")["validation/loss"] > 0
