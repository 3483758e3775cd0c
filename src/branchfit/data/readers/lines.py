"""The lines of a text file, which may be compressed or in a zip."""

import gzip
import io
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from branchfit.data.readers.records import ReadOptions
from branchfit.errors import BranchFitError

AnyPath = Path | zipfile.Path
STANDARD_INPUT = Path("-")


def text_lines(path: AnyPath, options: ReadOptions) -> Iterator[str]:
    """Lines that end in "\\n", whatever the file's own line ends are."""
    encoding = "utf-8" if options.prefer_utf8 and _may_be_utf8(path) else options.encoding
    try:
        with ExitStack() as stack:
            for number, line in enumerate(stack.enter_context(io.TextIOWrapper(_bytes(path, stack), encoding)), 1):
                if "\0" in line:
                    raise BranchFitError(
                        f"{path} line {number} holds a NUL, so the file is binary or not {encoding}: "
                        "save it as UTF-8 text, or name its encoding, such as utf-16, with data.encoding (--encoding)"
                    )
                yield line.removeprefix("\ufeff") if number == 1 else line
    except UnicodeError:
        raise BranchFitError(
            f"{path} is not {encoding} text: save it as UTF-8, or name its encoding, "
            "such as cp1252 or utf-16, with data.encoding (--encoding)"
        ) from None
    except LookupError:
        raise BranchFitError(f"the encoding {encoding!r} is unknown: use a name such as cp1252") from None
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise BranchFitError(f"{path} is not a whole gzip or zip file: copy or download it again") from None


def _bytes(path: AnyPath, stack: ExitStack) -> IO[bytes]:
    if str(path) == str(STANDARD_INPUT):
        return open(sys.stdin.fileno(), "rb", closefd=False)
    stream = stack.enter_context(path.open("rb"))
    return gzip.open(stream) if path.suffix.lower() == ".gz" else stream  # type: ignore[return-value]


def _may_be_utf8(path: AnyPath) -> bool:
    """A model's encoding would garble a UTF-8 file in silence. A pipe cannot be read twice to find out."""
    try:
        for _ in text_lines(path, ReadOptions()) if path.is_file() else ():
            pass
    except BranchFitError:
        return False
    return True
