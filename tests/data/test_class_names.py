import pytest

from branchfit.data.class_names import described_classes, name_documents


@pytest.mark.parametrize(
    ("labels", "descriptions", "texts"),
    [
        (["card_arrival", "LostCard"], None, ["card arrival", "Lost Card"]),
        (["好", "差"], None, ["好", "差"]),
        (["0", "1"], None, []),
        (["A", "B", "other"], None, []),
        (["0", "spam"], {"0": "a wanted message", "spam": "an advert"}, ["a wanted message", "spam: an advert"]),
    ],
)
def test_what_an_encoder_reads_for_each_class(labels, descriptions, texts):
    assert name_documents(labels, descriptions) == [(text,) for text in texts]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_classes_keeps_names_as_written(tmp_path, encoding):
    (tmp_path / "classes.yaml").write_text("no: refused\r\n007:\r\nnull: żółw\r\n", encoding)
    assert described_classes(str(tmp_path / "classes.yaml")) == {"no": "refused", "007": "", "null": "żółw"}


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("a: x\na: y\nb: z", "named twice"),
        ("a: b: c", "not YAML"),
        ("a, b", "lists no classes"),
        ("a: [x]\nb: y", "not one text"),
    ],
)
def test_a_bad_file_of_classes_is_refused(tmp_path, content, reason):
    (tmp_path / "classes.yaml").write_text(content)
    with pytest.raises(ValueError, match=reason):
        described_classes(str(tmp_path / "classes.yaml"))
