"""Mail, as its subject and its decoded body with no markup: single messages, and mbox files."""

import codecs
import io
import mailbox
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from email import message_from_bytes, policy
from email.headerregistry import HeaderRegistry
from email.message import Message
from email.utils import parsedate_to_datetime
from html.parser import HTMLParser
from pathlib import Path

from branchfit.data.readers.limits import MAX_ROW_BYTES, AnyPath, row_too_long
from branchfit.data.readers.lines import opened_bytes
from branchfit.data.readers.records import ReadOptions, Record, Remark, Wanted, column_key
from branchfit.data.readers.signatures import EMLX_LENGTH, MBOX_SEPARATOR
from branchfit.errors import BranchFitError
from branchfit.tasks.cell import Value

# Every header as plain text, since the parsers of addresses raise on malformed ones.
_HEADERS = HeaderRegistry(use_default_map=False)
# Python does not decode a body whose transfer encoding has a space after its name.
_POLICY = policy.default.clone(header_factory=lambda name, value: _HEADERS(name, value.strip()))
# Mail programs name these, and write their supersets.
_SUPERSETS = {"iso8859-1": "cp1252", "gb2312": "gb18030", "gbk": "gb18030", "euc_kr": "cp949", "shift_jis": "cp932"}
_LONGEST_SEPARATOR = 1000
# Flowed text (RFC 3676) is wrapped after a space, even inside a word. A signature's "-- " ends a real line.
_SOFT_BREAK = re.compile(r"(?m)(?<!^--) \r?\n(?:>+ ?| )?+(?=\S)")
_HIDDEN_TAGS = {"script", "style", "title", "template", "xml"}
_BLOCK_TAGS = re.compile(r"p|div|br|hr|li|[uod]l|d[td]|h[1-6]|table|t[rdh]|blockquote|pre|section|header|footer")

_UNDECODED = Remark(
    "mails that are not in their stated encoding have \ufffd for some characters",
    "Name the encoding of those that state none with --encoding (data.encoding)",
)
_NO_BODY = Remark("mails with no text in their body, such as encrypted ones, are read by their subject")


def read_message(path: AnyPath, wanted: Wanted, options: ReadOptions) -> Iterator[Record]:
    with opened_bytes(path) as stream:
        content = stream.read(MAX_ROW_BYTES + 1)
    if length := re.match(EMLX_LENGTH.encode(), content):
        content = content[length.end() : length.end() + int(length[1])]
    folders = Path(str(path)).absolute().parents
    folder = folders[1] if folders[0].name in ("cur", "new") else folders[0]
    yield _record(content, str(path), {"file": str(path), "mailbox": folder.name.lstrip(".")}, wanted, options)


def read_mbox(path: AnyPath, wanted: Wanted, options: ReadOptions) -> Iterator[Record]:
    # Apple Mail exports the folder Inbox.mbox, with a file mbox in it.
    named = Path(str(path)).parent if path.name == "mbox" else path
    name = named.name.removesuffix(".gz").removesuffix(".mbox")
    with ExitStack() as stack:
        box = stack.enter_context(closing(mailbox.mbox(_on_disk(path, stack), create=False)))
        if not len(box):
            raise BranchFitError(f"{path} holds no mail, as no line starts with 'From ': check its format (--format)")
        for number, content in enumerate(_messages(box), 1):
            yield _record(content, f"{path} message {number}", {"mailbox": name}, wanted, options)


def text_of_html(html: str) -> str:
    page = _Page()
    page.feed(html)
    page.close()
    return "\n".join(filter(None, (" ".join(line.split()) for line in "".join(page.pieces).split("\n"))))


def _on_disk(path: AnyPath, stack: ExitStack) -> Path:
    """`mailbox` takes only a plain file whose lines end in LF, so any other is copied."""
    if isinstance(path, Path) and path.is_file():
        with path.open("rb") as raw:
            if re.match(rb"From [^\r]*\r?\n", raw.readline(_LONGEST_SEPARATOR)):
                return path
    copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "mbox")
    # Latin-1 passes every byte through.
    with (
        opened_bytes(path) as stream,
        io.TextIOWrapper(stream, "latin-1") as lines,
        copy.open("w", encoding="latin-1") as target,
    ):
        target.write(lines.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8.decode("latin-1")))
        shutil.copyfileobj(lines, target)
    return copy


def _messages(box: mailbox.mbox) -> Iterator[bytes]:
    """`mailbox` starts one at every "From ", also in a body whose writer did not escape it."""
    content = b""
    for key in box.iterkeys():
        with closing(box.get_file(key, from_=True)) as stream:
            part = re.sub(rb"(?m)^>(>*From )", rb"\1", stream.read(MAX_ROW_BYTES + 1))
        if content and not MBOX_SEPARATOR.match(part[:_LONGEST_SEPARATOR].decode("latin-1")):
            # It has also taken the empty line before, unless that ends in CRLF.
            content += part if content.endswith(b"\r\n\r\n") else b"\n" + part
            continue
        if content:
            yield content
        content = part
    yield content


def _record(content: bytes, place: str, origin: dict[str, Value], wanted: Wanted, options: ReadOptions) -> Record:
    if len(content) > MAX_ROW_BYTES:
        raise row_too_long(place)
    try:
        message = message_from_bytes(content.removeprefix(codecs.BOM_UTF8).lstrip(), policy=_POLICY)
        body = re.sub(r"\r\n?", "\n", _body(message, options.encoding)).strip()
    except RecursionError:
        raise BranchFitError(f"{place} is nested too deeply: take that mail out") from None
    if not message.keys():
        raise BranchFitError(f"{place} is not mail, as it starts with no header: name its format with --format")
    subject = _header(message, "subject")
    cells = origin | {"date": _date(message), "from": _header(message, "from"), "to": _header(message, "to")}
    cells |= {"subject": subject, "body": body}
    # A model may have learned from a column of any name.
    is_whole = not wanted.text[1:] and column_key(wanted.text[0]) not in cells
    cells[wanted.text[0] if is_whole else "text"] = "\n\n".join(filter(None, (subject, body)))
    for column in wanted.others:
        if column_key(column) not in cells and column in message:
            cells[column] = _header(message, column)
    remark = _UNDECODED if "\ufffd" in subject + body else None if body else _NO_BODY
    return Record(place, cells, sparse=True, remark=remark)


def _header(message: Message, name: str) -> str:
    return " ".join(str(message.get(name, "")).split())


def _date(message: Message) -> str:
    written = _header(message, "date")
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(written).isoformat()
    return written


def _body(part: Message, encoding: str) -> str:
    """Every part that a mail program shows. Of alternatives, the plain one, unless it is empty."""
    if part.get_content_disposition() == "attachment":
        return ""
    if part.is_multipart():
        parts = [inner for inner in part.get_payload() if isinstance(inner, Message)]
        if part.get_content_subtype() != "alternative":
            return "\n\n".join(filter(None, (_body(inner, encoding).strip() for inner in parts)))
        parts.sort(key=lambda inner: inner.get_content_type() != "text/plain")
        return next(filter(str.strip, (_body(inner, encoding) for inner in parts)), "")
    content = part.get_payload(decode=True)
    if part.get_content_type() not in ("text/plain", "text/html") or not isinstance(content, bytes):
        return ""
    text = _decoded(content, part.get_content_charset() or "ascii", encoding)
    if str(part.get_param("format")).lower() == "flowed":
        text = _SOFT_BREAK.sub("" if str(part.get_param("delsp")).lower() == "yes" else " ", text)
    return text_of_html(text) if part.get_content_subtype() == "html" else text


def _decoded(content: bytes, stated: str, encoding: str) -> str:
    """`encoding` is for a mail that states none, or one that Python does not know."""
    with suppress(LookupError, ValueError):
        codec = codecs.lookup(stated.replace("windows-874", "cp874").removesuffix("-i")).name
        if codec != "ascii":
            return content.decode(_SUPERSETS.get(codec, codec), "replace")
    try:
        return content.decode(encoding, "replace")
    except LookupError:
        raise BranchFitError(f"the encoding {encoding!r} is unknown: check --encoding (data.encoding)") from None


class _Page(HTMLParser):
    """Gathers the text that a browser shows, with a line for each block."""

    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._hidden_in: str | None = None

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if tag in _HIDDEN_TAGS:
            self._hidden_in = self._hidden_in or tag
        self.pieces.append("\n" if _BLOCK_TAGS.fullmatch(tag) else "")

    def handle_endtag(self, tag: str) -> None:
        if tag == self._hidden_in:
            self._hidden_in = None
        self.pieces.append("\n" if _BLOCK_TAGS.fullmatch(tag) else "")

    def handle_data(self, data: str) -> None:
        if not self._hidden_in:
            self.pieces.append(data.replace("\n", " "))

    def parse_marked_section(self, i: int, report: bool = True) -> int:
        """Outlook writes `<![if ...]>`, and Python's parser raises on any word there that it does not know."""
        return self.parse_bogus_comment(i)
