"""What a file is by its first bytes, whatever its name says. A format that has no reader is refused by name."""

import csv
import re
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from itertools import product

from branchfit.data.readers.limits import LINES_ABOVE_HEADER, AnyPath, open_binary
from branchfit.data.readers.lines import STANDARD_INPUT, opened_bytes
from branchfit.data.readers.records import ReadOptions, column_key
from branchfit.errors import BranchFitError

WORKBOOKS = ("xlsx", "xlsm", "xlsb", "xls", "ods")
SEPARATORS = ",;\t|"
_FIELD = r"[!-9;-~]+:"
MBOX_SEPARATOR = re.compile(rf"From \S*.*\d\d:\d\d.*\r?\n>?(?:{_FIELD}|From )|From \S+\r?\n{_FIELD}")

# Mail that has passed through many servers has long headers.
_OPENING_BYTES = 32_768
_SENDER = re.compile(r"(?im)^from:")
# People type "From:" and "Subject:" too, but none of these.
_MACHINE_HEADER = re.compile(r"(?im)^(?:message-id|mime-version|received|return-path|delivered-to|content-type):")
_JSON_OPENING = re.compile(r'(?:\[\s*)?\{\s*"[^"\n]*"\s*:')
# Apple Mail's .emlx has the mail's length in bytes on a line above it.
EMLX_LENGTH = r"(\d{1,9}) *\n"
_HEADERS = re.compile(rf"(?:{EMLX_LENGTH})?(?:{_FIELD}.*\n(?:[ \t].*\n)*)+")
_MAY_BE_A_TABLE = ("txt", "md", "")
_FEWEST_TABLE_ROWS = 3
_REGULAR_SHARE = 2 / 3
_PROSE_LINE = re.compile(r"(?m)^[^\W\d].*\n")
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"

_AS_CSV = "export its rows as CSV"
_AS_TEXT = "save its text as a .txt file"
_UNPACK = "unpack it first"
# Each format's name, its first bytes, and the fix.
_BINARY_FORMATS = [
    ("a PDF document", rb"%PDF-\d", _AS_TEXT),
    ("an RTF document", rb"\{\\rtf", _AS_TEXT),
    ("an SPSS file", rb"\$FL[23]@", _AS_CSV),
    ("a Stata file", rb"<stata_dta>", _AS_CSV),
    ("a SAS file", rb"\0{12}\xc2\xea\x81\x60", _AS_CSV),
    ("R data", rb"(?:RDX\d\n)?X\n\0\0\0", _AS_CSV),
    ("an SQLite database", rb"SQLite format 3\0", _AS_CSV),
    ("an Access database", rb"\0\x01\0\0Standard (?:Jet|ACE)", _AS_CSV),
    ("a Python pickle", rb"\x80[\x02-\x05]", _AS_CSV),
    ("an Avro or HDF5 file", rb"Obj\x01|\x89HDF", _AS_CSV),
    ("an Outlook mailbox", rb"!BDN", "export it as mbox, or as .eml files"),
    ("an image", rb"\x89PNG|\xff\xd8\xff|GIF8[79]a", _AS_TEXT),
    ("a 7z, RAR, bzip2, xz or zstd archive", rb"7z\xbc\xaf|Rar!\x1a|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd", _UNPACK),
    ("a tar archive", rb"(?s:.{257})ustar(?:\0|  \0)", _UNPACK),
]
_WEB_PAGE = "a web page (HTML)"
_PAGE = r"(?i:(?:<\?xml[^>]*>\s*|<!--[^>]*>\s*)*<(?:!doctype html|html|head|body|table|meta|style)\b)"
_AS_TABLE = "open it in a spreadsheet program, and save it as .xlsx or CSV"
_REFERENCES = "export the references as CSV from your reference manager"
_TEXT_FORMATS = [
    (_WEB_PAGE, rf"{_PAGE}|MIME-Version:.*\n(?:.+\n)*Content-Type: multipart/related", _AS_TABLE),
    ("an Excel 2003 XML workbook", r"<\?xml(?s:.{,500})urn:schemas-microsoft-com:office:spreadsheet", _AS_TABLE),
    ("XML", r"<\?xml ", _AS_CSV),
    ("a list of references in RIS", r"(?:.*\n){,6}TY  - \w+\s*\n\w\w  -", _REFERENCES),
    ("a list of references in BibTeX", r"(?:.*\n){,6}@\w+\{[^,\s]*,\s*\w+\s*=", _REFERENCES),
    ("a list of references from PubMed (MEDLINE)", r"PMID- \d+\n", _REFERENCES),
    ("a list of references from Web of Science", r"FN .*\nVR \d", _REFERENCES),
    ("a list of references from EndNote", r"%0 .*\n%\w ", _REFERENCES),
    ("a vCard or iCalendar file", r"BEGIN:V(?:CARD|CALENDAR)\n", _AS_CSV),
    ("a file of subtitles (SRT or WebVTT)", r"WEBVTT\b|\d+\n[\d:,.]+ --> ", _AS_CSV),
    ("Weka's ARFF", r"(?i:(?:%.*\n|\n)*@relation .*\n(?:%.*\n|\n)*@attribute )", _AS_CSV),
    ("a CoNLL file, with a word on each line", r"-DOCSTART-|# (?:sent_id|newdoc)\b", _AS_CSV),
    ("an SQL dump", r"(?:--\n)?-- (?:MySQL|MariaDB|PostgreSQL)|PRAGMA foreign_keys|CREATE TABLE ", _AS_CSV),
    ("a Git LFS pointer", r"version https://git-lfs", "fetch the real file with `git lfs pull`"),
]
_ZIPPED_FORMATS = [
    ("a Word document", "word/document.xml", _AS_TEXT),
    ("a PowerPoint presentation", "ppt/presentation.xml", _AS_TEXT),
    ("a Numbers or Pages document", "Index/Document.iwa", _AS_CSV),
    ("an OpenDocument text or presentation", "content.xml", _AS_TEXT),
]
_OLD_OFFICE_FORMATS = {
    "doc": ("a Word document", _AS_TEXT),
    "ppt": ("a PowerPoint presentation", _AS_TEXT),
    "msg": ("an Outlook message", "save it as .eml"),
}


def real_format(path: AnyPath, named: str, text: Sequence[str], options: ReadOptions) -> str:
    """The format to read a file in, which is the `named` one of its extension unless its content says otherwise."""
    opening = _opening(path)
    if kind := _binary_format(path, opening, named):
        return kind
    top = _decoded(opening, options.encoding)
    if not top or (options.columns and named in ("csv", "tsv")):
        return named
    if _starts_with_header(top, text):
        return "tsv" if named == "tsv" else "csv"
    if kind := mail_format(top):
        return kind
    refuse_text_format(path, top)
    if _JSON_OPENING.match(top) and not _PROSE_LINE.search(top):
        return named if named in ("jsonl", "ndjson") else "json"
    if named in WORKBOOKS and top.startswith("<"):
        raise _not_read(path, _WEB_PAGE, _AS_TABLE)
    if named in WORKBOOKS and ("\0" not in top or opening.startswith((b"\xff\xfe", b"\xfe\xff"))):
        return "csv"
    if named in _MAY_BE_A_TABLE and _has_table(top, text):
        return "csv"
    return named


def document_format(path: AnyPath, named: str, options: ReadOptions) -> str | None:
    """For a file in a folder per class: "eml" or "mbox" if it is mail, and "html" for a web page."""
    opening = _opening(path)
    _binary_format(path, opening, named)
    if named in ("eml", "mbox"):
        return named
    top = _decoded(opening, options.encoding)
    return "html" if named in ("html", "htm") or re.match(_PAGE, top) else mail_format(top)


def mail_format(top: str) -> str | None:
    if MBOX_SEPARATOR.match(top):
        return "mbox"
    headers = _HEADERS.match(top)
    return "eml" if headers and _SENDER.search(headers[0]) and _MACHINE_HEADER.search(headers[0]) else None


def refuse_text_format(path: AnyPath, top: str) -> None:
    """`top` is the file's first lines."""
    for name, signature, fix in _TEXT_FORMATS:
        if re.match(signature, top):
            raise _not_read(path, name, f"{fix}. If each line is a text after all, give --format txt")


def _not_read(path: AnyPath, name: str, fix: str) -> BranchFitError:
    return BranchFitError(f"{path} is {name}, which BranchFiT does not read: {fix}")


def _opening(path: AnyPath) -> bytes:
    """Empty for a pipe, which can be read only once."""
    if str(path) == str(STANDARD_INPUT) or not path.is_file():
        return b""
    with opened_bytes(path) as stream:
        return stream.read(_OPENING_BYTES)


def _decoded(opening: bytes, encoding: str) -> str:
    """Only to be recognised. The reader reports a wrong encoding."""
    with suppress(LookupError, UnicodeError):
        return re.sub(r"\r\n?", "\n", opening.decode(encoding, "ignore")).removeprefix("\ufeff").lstrip()
    return ""


def _binary_format(path: AnyPath, opening: bytes, named: str) -> str | None:
    for name, signature, fix in _BINARY_FORMATS:
        if re.match(signature, opening):
            raise _not_read(path, name, fix)
    if opening.startswith(b"PAR1\x15"):
        return "parquet"
    if opening.startswith(b"ARROW1\0"):
        return "arrow"
    if opening.startswith(_OLD_OFFICE):
        if named in _OLD_OFFICE_FORMATS:
            raise _not_read(path, *_OLD_OFFICE_FORMATS[named])
        return named if named in WORKBOOKS else "xls"
    return _zipped_format(path, named) if opening.startswith(b"PK\x03\x04") else None


def _zipped_format(path: AnyPath, named: str) -> str:
    workbook = named if named in WORKBOOKS else "xlsx"
    try:
        with open_binary(path) as stream:
            archive = zipfile.ZipFile(stream)
            entries = archive.namelist()
            if any(entry.startswith("xl/") for entry in entries):
                return workbook
            if "mimetype" in entries and b"spreadsheet" in archive.open("mimetype").read(100):
                return workbook
    except zipfile.BadZipFile:
        raise BranchFitError(f"{path} is not a whole workbook or zip: copy or download it again") from None
    for name, entry, fix in _ZIPPED_FORMATS:
        if entry in entries:
            raise _not_read(path, name, fix)
    raise BranchFitError(f"{path} is a zip: unpack it, or give it by itself with a name that ends in .zip")


def _starts_with_header(top: str, text: Sequence[str]) -> bool:
    """Whether its first line names a text column among others, and its next row has as many cells."""
    keys = set(map(column_key, text))
    for separator in SEPARATORS:
        with suppress(csv.Error):
            rows = filter(None, csv.reader(top.splitlines(keepends=True), delimiter=separator))
            header = next(rows, [])
            if header[1:] and not keys.isdisjoint(map(column_key, header)) and len(next(rows, header)) == len(header):
                return not top.startswith(("{", "["))
    return False


def _has_table(top: str, text: Sequence[str]) -> bool:
    """Whether lines are as regular as no prose is: below a title and a header, or with tabs from the first on."""
    lines = [line for line in top.splitlines()[:LINES_ABOVE_HEADER] if line.strip()]
    keys = set(map(column_key, text))
    for start, separator in product(range(len(lines) - _FEWEST_TABLE_ROWS + 1), SEPARATORS):
        with suppress(csv.Error):
            header, *rows = csv.reader(lines[start:], delimiter=separator)
            # Some may be a footer, or cut off.
            regular = sum(len(row) == len(header) for row in rows)
            is_regular = regular >= max(_FEWEST_TABLE_ROWS - 1, _REGULAR_SHARE * len(rows))
            if header[1:] and is_regular and keys & set(map(column_key, header)):
                return True
    if len(lines) < _FEWEST_TABLE_ROWS or "__label__" in lines[0]:
        return False
    # The last line may be cut off.
    tabs = lines[0].strip().count("\t")
    return tabs > 0 and all(line.count("\t") == tabs for line in lines[:-1])
