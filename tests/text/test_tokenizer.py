import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.runs import sample_rows

from branchfit.errors import BranchFitError
from branchfit.text.sentencepiece import SentencePieceTokenizer, sample_passages

UNKNOWN = 1


def trained(texts, size=600):
    return SentencePieceTokenizer.train(texts, size, sample_characters=100_000)


@pytest.fixture(scope="module")
def tokenizer():
    return trained(text for text, _ in sample_rows())


def ids(tokenizer, *fields):
    return tokenizer.encode([fields])[0].tolist()


@given(st.text())
def test_any_text_has_known_tokens_whose_spans_tile_it(tokenizer, text):
    marker, *spans = tokenizer.spans((text,))
    assert UNKNOWN not in ids(tokenizer, text)
    assert len(ids(tokenizer, text)) == 1 + len(spans)
    assert marker == (0, None, None)
    assert [span.start for span in spans[1:]] == [span.end for span in spans[:-1]]
    covered = "".join(text[span.start : span.end] for span in spans)
    assert unicodedata.normalize("NFKC", covered).strip(" ▁") == unicodedata.normalize("NFKC", text).strip(" ▁")


@pytest.mark.parametrize("before", ["Zażółć", "映画は最高", "فيلم رائع", "👩‍👩‍👧", "e\u0301ﬁ  ", "a\r\nb"])
def test_offsets_count_characters_of_the_users_own_text(tokenizer, before):
    text = f"{before} the"
    last = tokenizer.spans((text,))[-1]
    assert tokenizer.vocabulary[ids(tokenizer, text)[-1]] == "▁the"
    assert (text[last.start : last.end].strip(), last.end) == ("the", len(text))


def test_case_and_line_breaks_are_kept(tokenizer):
    assert len({tuple(ids(tokenizer, text)) for text in ("a film", "A film", "a FILM", "a\nfilm")}) == 4


def test_composed_and_decomposed_letters_are_alike(tokenizer):
    assert ids(tokenizer, "caf\u00e9") == ids(tokenizer, "cafe\u0301")


def test_markers_cannot_be_typed(tokenizer):
    begin, _, between, _ = ids(tokenizer, "a", "a")
    assert not {0, begin, between} & set(ids(tokenizer, "<s> <field> <pad>")[1:])
    assert [span.field for span in tokenizer.spans(("a", "a"))] == [0, 0, 1, 1]


def test_the_vocabulary_size_is_a_ceiling():
    assert len(trained(["one short line"], size=30_000).vocabulary) < 300


def test_a_row_of_any_length_is_learned_from():
    article = " ".join(f"żółw{index % 7} {index} idzie" for index in range(3000))
    assert "▁żółw" in trained([article]).vocabulary


def test_a_script_without_spaces_trains():
    text = "".join(chr(0x4E00 + (index * index) % 97) for index in range(20_000))
    assert len(ids(trained([text]), text)) < len(text)


def test_a_vocabulary_smaller_than_the_alphabet_names_a_size_that_works():
    texts = ["".join(chr(0x4E00 + (row * 31 + index**2) % 900) for index in range(50)) for row in range(200)]
    with pytest.raises(BranchFitError, match=r"tokenizer\.vocab_size=\d+") as refusal:
        trained(texts, size=400)
    assert UNKNOWN not in ids(trained(texts, size=int(str(refusal.value).rpartition("=")[2])), texts[0])


def test_the_sample_is_bounded_repeatable_and_from_the_whole_corpus():
    corpus = [f"line {index:06}" for index in range(50_000)]
    sample = sample_passages(iter(corpus), 11_000)
    assert 8_000 < sum(map(len, sample)) <= 11_000
    assert sample == sample_passages(iter(corpus), 11_000)
    assert 0.4 < sum(line >= corpus[25_000] for line in sample) / len(sample) < 0.6
