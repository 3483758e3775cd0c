"""Time and memory that each command takes to refuse a small compressed file with one text of 1 GB.

    python benchmarks/enormous_rows.py MODEL FOLDER [--only line.csv.gz]

The files are made in FOLDER, once. Each is given to `predict`, and the first to every command that reads rows.
The status is 1 if one is not refused within the targets. Linux only.
"""

import argparse
import gzip
import os
import subprocess
import sys
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

TARGET_SECONDS = 3
TARGET_GB = 1
GIGABYTE = 10**9
COMMANDS = [
    "predict MODEL FILE",
    "evaluate MODEL FILE",
    "drift MODEL FILE",
    "update MODEL FILE --out new",
    "fit FILE",
    "train stage=classifier data.train=FILE",
    "train stage=pretrain data.train=FILE",
    "prepare data.train=FILE",
    "label FILE --port 0",
    "suggest FILE",
    "audit FILE",
]


def blocks(opening: str, filler: str = "a") -> Iterator[bytes]:
    yield opening.encode()
    block = filler.encode() * (10**6 // len(filler.encode()))
    for _ in range(GIGABYTE // len(block)):
        yield block


def write_gzip(path: Path, opening: str, filler: str = "a") -> None:
    with gzip.open(path, "wb", compresslevel=1) as file:
        file.writelines(blocks(opening, filler))


def write_zip(path: Path, member: str, opening: str) -> None:
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open(member, "w") as file,
    ):
        file.writelines(blocks(opening))


def write_zlib(path: Path) -> None:
    packer = zlib.compressobj(1)
    path.write_bytes(b"".join(map(packer.compress, blocks(""))) + packer.flush())


def write_table(path: Path) -> None:
    import pyarrow
    from pyarrow import feather, parquet

    table = pyarrow.table({"text": ["short", "a" * GIGABYTE], "label": ["a", "b"]})
    write = parquet.write_table if path.suffix == ".parquet" else feather.write_feather
    write(table, path, compression="zstd")


FILES: dict[str, Callable[[Path], None]] = {
    "line.csv.gz": partial(write_gzip, opening="label,text\na,"),
    "line.zip": partial(write_zip, member="rows.csv", opening="label,text\na,"),
    "emoji.txt.gz": partial(write_gzip, opening="", filler="🎬"),
    "mixed.txt.gz": partial(write_gzip, opening="", filler="a" * 9996 + "🎬"),
    "quoted.csv.gz": partial(write_gzip, opening='label,text\na,"', filler="a" * 99 + "\n"),
    "line.jsonl.gz": partial(write_gzip, opening='{"text": "'),
    "array.json.gz": partial(write_gzip, opening='[{"text": "'),
    "cell.xlsx": partial(write_zip, member="xl/sharedStrings.xml", opening="<sst><si><t>"),
    "text.spacy": write_zlib,
    "cell.parquet": write_table,
    "cell.arrow": write_table,
}


def is_refused_in_time(command: str, model: Path, file: Path) -> bool:
    words = [word.replace("MODEL", str(model)).replace("FILE", str(file)) for word in command.split()]
    started = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(
            [sys.executable, "-m", "branchfit", *words], cwd=scratch, stderr=subprocess.PIPE, text=True
        ) as process,
    ):
        messages = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - started
    gigabytes = usage.ru_maxrss * 1024 / GIGABYTE
    is_refused = os.waitstatus_to_exitcode(status) == 1 and ("the limit" in messages or " MB" in messages)
    figures = f"{seconds:.1f} | {usage.ru_utime + usage.ru_stime:.1f} | {gigabytes:.2f}"
    print(f"| {file.name} | {command} | {figures} | {'yes' if is_refused else messages[-300:]} |", flush=True)
    return is_refused and seconds <= TARGET_SECONDS and gigabytes <= TARGET_GB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", action="append", choices=FILES)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print("| file | command | seconds | CPU seconds | GB | refused |\n|---|---|---|---|---|---|")
    passed = []
    for name in arguments.only or FILES:
        file = (arguments.folder / name).resolve()
        if not file.exists():
            # In another process, since a child's peak memory starts from its parent's.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(FILES[name], file).result()
        commands = COMMANDS if name == next(iter(FILES)) else COMMANDS[:1]
        passed += [is_refused_in_time(command, arguments.model.resolve(), file) for command in commands]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
