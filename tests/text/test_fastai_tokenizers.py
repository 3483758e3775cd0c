import sys
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.fastai_files import needs_spacy, sentencepiece, words

from branchfit.errors import BranchFitError
from branchfit.text import TOKENIZERS, fastai
from branchfit.text.fastai import FastaiSentencePiece, FastaiWords

KINDS = [
    *(pytest.param("words", version, marks=needs_spacy) for version in ("v1", "v2")),
    *(("pieces", version) for version in ("v1", "v2")),
]
FRAGMENTS = [
    " ",
    " ",
    "\n",
    "no ",
    "no no ",
    "!",
    "!!!",
    "...",
    "İ",
    "Film",
    "OK",
    "&amp;",
    "<br />",
    " @.@ ",
    "ﬁ",
    "2",
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=12).map("".join)


@cache
def tokenizer(kind, version):
    if kind == "words":
        return FastaiWords(words(version), version, "en")
    model, pieces = sentencepiece(version)
    return FastaiSentencePiece(pieces, version, model)


def placed(tokenizer, *fields):
    """Each token, with the part of the user's text that it stands for."""
    texts = [None if start is None else fields[field][start:end] for field, start, end in tokenizer.spans(fields)]
    return list(zip(tokenizer.tokens(fields), texts, strict=True))


@needs_spacy
@pytest.mark.parametrize(
    ("text", "v1", "v2"),
    [
        ("", "", ""),
        ("I don't", "i do n't", "i do n't"),
        ("A GREAT Film", "a xxup great xxmaj film", "a xxup great xxmaj film"),
        ("McCoy (Łódź)", "mccoy ( xxmaj łódź )", "mccoy ( łódź )"),
        ("no!!! no!!!!", "no ! ! ! no xxrep 4 !", "no xxrep 3 ! no xxrep 4 !"),
        ("so so so", "so so so", "xxwrep 3 so"),
        ("so so so so bad", "xxwrep 4 so bad", "xxwrep 4 so bad"),
        ("well...", "well ...", "well …"),
        ("a<br />b/c", "a|\n |b|/|c", "a|\n|b|/|c"),
        ("caf&eacute; #36;5 1 @,@ 5", "café $ 5 1,5", "café $ 5 1 @,@ 5"),
    ],
)
def test_each_version_has_its_own_rules(text, v1, v2):
    for version, expected in (("v1", v1), ("v2", v2)):
        tokens = expected.split("|") if "|" in expected else expected.split()
        assert tokenizer("words", version).tokens((text,)) == ["xxbos", *tokens]


@needs_spacy
def test_tokens_point_into_the_users_own_text():
    assert placed(tokenizer("words", "v2"), "İz  Caf&eacute;<br />BAD!!!! no no no.") == [
        *(("xxbos", None), ("i̇z", "İz"), ("xxmaj", None), ("café", "Caf&eacute;"), ("\n", "<br />")),
        *(("xxup", None), ("bad", "BAD"), ("xxrep", None), ("4", "!!!"), ("!", "!")),
        *(("xxwrep", None), ("3", "no no "), ("no", "no"), (".", ".")),
    ]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_piece_points_at_its_word_and_a_marker_at_nothing(version):
    assert placed(tokenizer("pieces", version), "  The   THE") == [
        *(("▁xxbos", None), ("▁xxmaj", None), ("▁the", "The"), ("▁xxup", None), ("▁the", "THE"))
    ]


@needs_spacy
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_fields_are_numbered(version):
    split = tokenizer("words", version)
    assert placed(split, "one", "", "Two") == [
        *(("xxbos", None), ("xxfld", None), ("1", None), ("one", "one"), ("xxfld", None), ("2", None)),
        *(("xxfld", None), ("3", None), ("xxmaj", None), ("two", "Two")),
    ]
    assert [span.field for span in split.spans(("one", "", "Two"))] == [0, 0, 0, 0, 1, 1, 2, 2, 2, 2]


@pytest.mark.parametrize(("kind", "version"), KINDS)
@given(fields=st.lists(TEXTS, min_size=1, max_size=3))
def test_any_text_has_a_span_for_each_id_in_order_and_no_letter_is_left_out(kind, version, fields):
    split, document = tokenizer(kind, version), tuple(fields)
    spans = split.spans(document)
    assert len(spans) == len(split.encode([document])[0]) > 0
    assert [span.field for span in spans] == sorted(span.field for span in spans)
    for index, field in enumerate(fields):
        covered = [at for own, start, end in spans if own == index and end for at in range(start, end)]
        assert covered == sorted(set(covered) & set(range(len(field))))
        assert {at for at, character in enumerate(field) if character in "FilmOKİ"} <= set(covered)


@pytest.mark.parametrize(("kind", "version"), KINDS)
def test_a_saved_tokenizer_is_the_same_and_unlike_the_other_version(tmp_path, kind, version):
    split, document = tokenizer(kind, version), ("The END!!! 映",)
    split.save(tmp_path)
    loaded = TOKENIZERS[split.kind].load(tmp_path)
    assert loaded.encode([document])[0].tolist() == split.encode([document])[0].tolist()
    assert loaded.fingerprint == split.fingerprint != tokenizer(kind, {"v1": "v2", "v2": "v1"}[version]).fingerprint


@needs_spacy
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_run_without_spaces_is_cut_before_spacy_sees_it(version):
    assert [len(text) for _, text in placed(tokenizer("words", version), "ab" * 550)[1:]] == [500, 500, 100]


def test_version_2_numbers_pieces_by_its_own_list():
    model, _ = sentencepiece("v2")
    split = FastaiSentencePiece(["xxunk", "映", "▁the", "▁xxbos"], "v2", model)
    assert split.encode([("the映 the画",)])[0].tolist() == [3, 2, 1, 2, 0]


@needs_spacy
def test_a_refitted_vocabulary_has_the_new_words_and_then_the_old():
    old = tokenizer("words", "v2")
    pieces = old.refit([("zeugma zeugma zeugma, zeugma hapax",), ("zeugma",)], 20).vocabulary
    assert len(pieces) == len(set(pieces)) == 20
    assert pieces[:11] == [*words()[:9], "zeugma", words()[9]]
    assert "hapax" not in pieces


@needs_spacy
def test_the_words_that_spacy_remembers_are_bounded(monkeypatch):
    split = FastaiWords(words(), "v2", "xx")
    limit = len(split._spacy.vocab.strings) + 300
    monkeypatch.setattr(fastai, "_MOST_STRINGS", limit)
    split.encode([(f"word{index}",) for index in range(600)])
    assert len(split._spacy.vocab.strings) < limit + 20


@needs_spacy
@pytest.mark.parametrize("language", ["qq", "English", "en.punctuation"])
def test_an_unknown_language_is_refused(language):
    with pytest.raises(BranchFitError, match="spaCy has no language"):
        FastaiWords(words(), "v2", language)


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "spacy", None)
    with pytest.raises(BranchFitError, match=r"pip install .*\[fastai\]"):
        FastaiWords(words(), "v2", "en")
