"""Mail is its subject and its decoded body, however it is kept."""

import gzip
import mailbox
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.brought import TEXTS, learned, mail, mbox, predicted, write, write_zip

from branchfit import BranchFitError

ENCODINGS = st.tuples(
    st.sampled_from(["utf-8", "iso-8859-2"]), st.sampled_from(["base64", "quoted-printable", "8bit"]), st.booleans()
)
HEADERS = b"From: ann@example.com\nSubject: Hi\nMIME-Version: 1.0\n"


@settings(max_examples=30)
@given(
    st.lists(st.tuples(TEXTS, TEXTS, ENCODINGS), min_size=1, max_size=4),
    st.sampled_from(["eml", "mbox", "gz", "zip", "Maildir"]),
)
def test_mail_is_read_back(tmp_path_factory, written, store):
    path = tmp_path_factory.mktemp("mail") / "Inbox"
    messages = []
    expected = []
    for subject, body, (charset, transfer, has_attachment) in written:
        subject = subject.replace("\n", " ")
        body += "\nFrom me"
        messages.append(mail(body, subject, charset=charset, cte=transfer))
        expected.append(f"{subject}\n\n{body}")
        if has_attachment:
            messages[-1].add_attachment("not this", filename="notes.txt")
    if store == "eml":
        for number, message in enumerate(messages):
            write(path / f"{number}.eml", bytes(message).replace(b"\n", b"\r\n"))
    else:
        box = mailbox.Maildir(path) if store == "Maildir" else mailbox.mbox(path)
        for message in messages:
            box.add(message)
        box.close()
    if store == "gz":
        path = write(path.with_suffix(".mbox.gz"), gzip.compress(path.read_bytes()))
    if store == "zip":
        path = write_zip(path.with_suffix(".zip"), {"Takeout/Mail/All.mbox": path.read_bytes()})
    assert sorted(predicted(path)) == sorted(expected)


def test_markup_is_dropped_and_plain_text_is_preferred(tmp_path):
    page = (
        "<head><title>no</title><style>p {}</style></head><![if !x]><p>I was <b>char</b>ged\n&amp; sad<br>Ann<![foo]>"
    )
    both = mail("plain")
    both.add_alternative(page, subtype="html")
    hollow = mail("")
    hollow.add_alternative(page, subtype="html")
    path = write(tmp_path / "all.mbox", mbox([mail(page, subtype="html"), both, hollow]))
    assert predicted(path, "body") == ["I was charged & sad\nAnn", "plain", "I was charged & sad\nAnn"]


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_a_line_that_starts_with_from_starts_no_mail(tmp_path, line_end):
    path = write(tmp_path / "Inbox", mbox([mail("one\n\nFrom now on\nyes"), mail("two")]).replace(b"\n", line_end))
    assert predicted(path, "body") == ["one\n\nFrom now on\nyes", "two"]


@pytest.mark.parametrize(
    ("header", "body", "text"),
    [
        (b"", "Zoë".encode(), "Zoë"),
        (b"Content-Type: text/plain; charset=unknown-8bit\n", "Zoë".encode(), "Zoë"),
        (b"Content-Type: text/plain; charset=iso-8859-1\n", "it’s".encode("cp1252"), "it’s"),
        (b"Content-Transfer-Encoding: base64 \n", b"dGV4dA==", "text"),
        (b"Content-Type: text/plain; format=flowed\n", b"> one \n> two\n-- \nAnn", "> one two\n-- \nAnn"),
        (b"Content-Type: text/plain; format=flowed; delsp=yes\n", b"a wo \nrd  \nmore", "a word more"),
        (b"To: <<@, :;\nDate: never\n", b"text", "text"),
    ],
)
def test_a_body_is_decoded_however_its_headers_describe_it(tmp_path, header, body, text):
    assert predicted(write(tmp_path / "1.eml", HEADERS + header + b"\n" + body), "body") == [text]


def test_bytes_in_no_stated_encoding_are_counted(tmp_path, caplog):
    path = write(tmp_path / "1.eml", HEADERS + "\nZoë".encode("cp1252"))
    assert predicted(path, "body", encoding="cp1252") == ["Zoë"] and not caplog.text
    assert predicted(path, "body") == ["Zo\ufffd"] and "--encoding" in caplog.text


def test_a_folder_per_class_may_hold_any_kind_of_mail(tmp_path):
    root = tmp_path / "mail"
    write(root / "a" / "cur" / "1700000000.M1P2.host!2,S", bytes(mail("one")))
    write(root / "b" / "new" / "1700000001.M1P2.host", bytes(mail("two")))
    write(root / "b" / "dovecot-uidlist", "3 V1")
    for source in (root, shutil.make_archive(tmp_path / "zipped", "zip", tmp_path, "mail")):
        assert learned(source, "body")[0] == [("one", "a"), ("two", "b")]
    write(tmp_path / "others" / "a" / "101", bytes(mail("one")))
    write(tmp_path / "others" / "b" / "all.mbox", mbox([mail("two"), mail("three")]))
    apple = bytes(mail("four"))
    write(tmp_path / "others" / "c" / "7.emlx", b"%d   \n%s<?xml version='1.0'?><plist/>" % (len(apple), apple))
    assert learned(tmp_path / "others", "body")[0] == [("one", "a"), ("two", "b"), ("three", "b"), ("four", "c")]


def test_a_mailbox_or_a_header_can_be_the_label(tmp_path):
    tagged = mail("one")
    tagged["X-Gmail-Labels"] = "Inbox,Money"
    write(tmp_path / "boxes" / "a.mbox", mbox([tagged, mail("two")]))
    write(tmp_path / "boxes" / "a.msf", "index")
    write(tmp_path / "boxes" / "b", mbox([mail("three")]))
    assert learned(tmp_path / "boxes", "body", "mailbox")[0] == [("one", "a"), ("two", "a"), ("three", "b")]
    assert learned(tmp_path / "boxes/a.mbox", "body", "x-gmail-labels", multi=True)[0] == [("one", ["Inbox", "Money"])]
    inbox = mailbox.Maildir(tmp_path / "Maildir")
    inbox.add(mail("one"))
    inbox.add_folder("Billing").add(mail("two"))
    assert sorted(learned(tmp_path / "Maildir", "body", "mailbox")[0]) == [("one", "Maildir"), ("two", "Billing")]


def test_classes_named_new_and_typed_headers_are_no_mail(tmp_path):
    write(tmp_path / "new" / "1234567890123.txt", "From: me\nSubject: this\n\ntyped")
    write(tmp_path / "used" / "1.html", "<p>a page</p>")
    write(tmp_path / "used" / "2.txt", "<!DOCTYPE html><p>a page</p>")
    assert learned(tmp_path)[0] == [("From: me\nSubject: this\n\ntyped", "new"), *[("a page", "used")] * 2]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [("a.eml", "only words", "not mail"), ("a.mbox", "words", "no mail"), ("a.msg", b"\xd0\xcf\x11\xe0", "Outlook")],
)
def test_what_is_not_mail_is_named(tmp_path, name, content, words):
    with pytest.raises(BranchFitError, match=words):
        predicted(write(tmp_path / name, content))
