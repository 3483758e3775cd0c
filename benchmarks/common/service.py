"""`branchfit serve` on loopback."""

import http.client
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import psutil

from benchmarks.common.commands import RunFailedError


class Server(NamedTuple):
    port: int
    process: psutil.Process

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)


@contextmanager
def serving(folder: Path, *arguments: object) -> Iterator[Server]:
    command = [sys.executable, "-m", "branchfit", "serve", folder, "--port", 0, *arguments]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            if not line.startswith("Serving"):
                raise RunFailedError(line.strip())
            yield Server(urlsplit(line.split()[-1]).port, psutil.Process(process.pid))
        finally:
            process.kill()


def call(server: Server, path: str, body: object = None) -> Any:
    with closing(server.connect()) as connection:
        connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body))
        response = connection.getresponse()
        answer = json.load(response)
    if response.status != 200:
        raise http.client.HTTPException(answer)
    return answer
