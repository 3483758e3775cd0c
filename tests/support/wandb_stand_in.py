"""A stand-in for the W&B service, on loopback.

It answers just enough for the real client, and keeps what it is sent. That tests our wiring, and not what the
service would accept.
"""

import gzip
import json
import os
import re
import sys
import threading
from base64 import b64encode
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote
from uuid import uuid4

import pytest

KEY = "k" * 40
_PROJECT = {"id": "project", "name": "branchfit", "entity": {"id": "team", "name": "team"}}


@dataclass
class Run:
    variables: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    endings: list = field(default_factory=list)
    """In order: each "preempting", and each exit code."""
    used: list = field(default_factory=list)
    rows_at_last_end: int = 0

    @property
    def config(self):
        return {key: entry["value"] for key, entry in json.loads(self.variables["config"]).items()}

    def values(self, key):
        return [row[key] for row in self.history if key in row]


class StandIn(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, trials=()):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.received, self.files, self.artifacts, self.views = [], {}, [], []
        self.runs = defaultdict(Run)
        self.sweep = None
        self.trials = dict(trials)
        """By run id, the parameters to hand to agents. A run that is preempted is handed out again."""
        self._waiting, self._served = list(self.trials), set()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def environment(self, home):
        """Keeps a client on this server, and out of the user's own W&B folders."""
        folders = {f"WANDB_{name}_DIR": str(home / name.lower()) for name in ("CONFIG", "CACHE", "DATA", "ARTIFACT")}
        return folders | {
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": KEY,
            "NETRC": str(home / "netrc"),
            "WANDB_ERROR_REPORTING": "false",
            "WANDB__DISABLE_STATS": "true",
            "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": self.url,
            "WANDB__FILE_STREAM_TRANSMIT_INTERVAL": "0.2",
        }

    def go_away(self):
        self.shutdown()
        self.server_close()

    def table(self, run, key):
        table = json.loads(self.files[f"/files/{run}/{self.runs[run].summary[key]['path']}"])
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]

    def stream(self, name, sent):
        run, files = self.runs[name], sent.get("files") or {}
        if history := files.get("wandb-history.jsonl"):
            run.history[history["offset"] :] = map(json.loads, history["content"])
        if summary := files.get("wandb-summary.json"):
            run.summary = json.loads(summary["content"][-1])
        if sent.get("preempting"):
            run.endings.append("preempting")
            self._waiting.insert(0, name)
        if sent.get("complete"):
            run.endings.append(sent["exitcode"])
            run.rows_at_last_end = len(run.history)
        return {"exitcode": None, "limits": {}}

    def graphql(self, operation, given):
        return getattr(self, f"_{operation}", lambda given: {})(given)

    def _upload(self, path):
        return {"uploadUrl": f"{self.url}/files/{path}", "uploadHeaders": []}

    def _Viewer(self, given):
        return {"viewer": {"id": "user", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}}

    def _ServerFeaturesQuery(self, given):
        return {"serverInfo": {"features": []}}

    def _UpsertBucket(self, given):
        name = given.get("name") or given["id"]
        run = self.runs[name]
        run.variables |= {key: value for key, value in given.items() if value is not None}
        bucket = {"id": name, "name": name, "displayName": run.variables.get("displayName"), "project": _PROJECT}
        return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(run.history)}, "inserted": True}}

    def _RunResumeStatus(self, given):
        bucket = None
        if run := self.runs.get(given["name"]):
            bucket = {
                "id": given["name"],
                "name": given["name"],
                "summaryMetrics": json.dumps(run.summary),
                "historyLineCount": len(run.history),
                "logLineCount": 0,
                "eventsLineCount": 0,
                "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
                "eventsTail": "[]",
                "config": run.variables["config"],
                "wandbConfig": '{"t": {}}',
            }
        return {"model": _PROJECT | {"bucket": bucket}}

    def _CreateRunFiles(self, given):
        files = [{"name": name} | self._upload(f"{given['run']}/{name}") for name in given["files"]]
        return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}

    def _ArtifactType(self, given):
        return {"project": None}

    def _CreateArtifact(self, given):
        self.artifacts.append(given["input"] | {"files": [], "committed": False})
        artifact = {"id": str(len(self.artifacts) - 1), "state": "PENDING", "artifactSequence": {}}
        return {"createArtifact": {"artifact": artifact}}

    def _CreateArtifactManifest(self, given):
        manifest = {"id": "manifest", "file": {"id": "file"} | self._upload("manifest")}
        return {f"{verb}ArtifactManifest": {"artifactManifest": manifest} for verb in ("create", "update")}

    _UpdateArtifactManifest = _CreateArtifactManifest

    def _CreateArtifactFiles(self, given):
        edges = []
        for file in given["input"]["artifactFiles"]:
            self.artifacts[int(file["artifactID"])]["files"].append(file["name"])
            upload = self._upload(f"artifact-{file['artifactID']}/{file['name']}")
            edges.append({"node": upload | {"artifact": {"id": file["artifactID"]}}})
        return {"createArtifactFiles": {"files": {"edges": edges}}}

    def _CommitArtifact(self, given):
        self.artifacts[int(given["artifactID"])]["committed"] = True
        return {"commitArtifact": {"artifact": {"id": given["artifactID"], "digest": "digest"}}}

    def _ArtifactMembershipByName(self, given):
        names = [artifact["artifactCollectionName"] for artifact in self.artifacts]
        if (name := given["name"].removesuffix(":latest")) not in names:
            return {"project": {"artifactCollectionMembership": None}}
        collection = {"__typename": "ArtifactSequence", "name": name, "project": _PROJECT | {"internalId": "project"}}
        shared = {"id": name, "versionIndex": 0, "createdAt": "2026-01-01T00:00:00", "aliases": []}
        artifact = shared | dict.fromkeys(("description", "metadata", "historyStep", "commitHash", "updatedAt"))
        artifact |= {"artifactSequence": collection, "artifactType": {"name": "model"}, "state": "COMMITTED"}
        artifact |= {"ttlDurationSeconds": 0, "ttlIsInherited": False, "tags": [], "size": 1, "fileCount": 1}
        membership = shared | {"artifactCollection": collection, "artifact": artifact | {"digest": "digest"}}
        return {"project": {"artifactCollectionMembership": membership}}

    def _UseArtifact(self, given):
        self.runs[given["runName"]].used.append(given["artifactID"])
        return {"useArtifact": {"artifact": {"id": given["artifactID"]}}}

    def _UpsertSweep(self, given):
        self.sweep = given["config"]
        return {"upsertSweep": {"sweep": {"name": "sweep1", "project": _PROJECT}, "configValidationWarnings": []}}

    def _SweepWithRuns(self, given):
        return {"project": {"sweep": {"id": "1", "name": "sweep1", "config": self.sweep, "runs": {"edges": []}}}}

    def _CreateAgent(self, given):
        return {"createAgent": {"agent": {"id": uuid4().hex}}}

    def _Heartbeat(self, given):
        commands = [{"type": "stop", "run_id": name} for name in json.loads(given["runState"]) if self._prunes(name)]
        if given["id"] not in self._served and self._waiting:
            self._served.add(given["id"])
            name = self._waiting.pop(0)
            arguments = {key: {"value": value} for key, value in self.trials[name].items()}
            commands = [{"type": "run", "run_id": name, "program": "", "args": arguments}]
        return {"agentHeartbeat": {"agent": {"id": given["id"]}, "commands": json.dumps(commands)}}

    def _prunes(self, name):
        """The run called `resumed` is pruned as soon as it logs again after a preemption."""
        run = self.runs.get(name)
        return name == "resumed" and run and 0 < run.rows_at_last_end < len(run.history)

    def _UpsertView2(self, given):
        self.views.append(given)
        return {"upsertView": {"view": {"id": "view", "name": given["name"]}, "inserted": True}}


@contextmanager
def serving(home):
    """A stand-in that this process, and those that it starts, take for W&B."""
    import wandb

    with StandIn() as server, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        for name, value in server.environment(home).items():
            patch.setenv(name, value)
        try:
            yield server
        finally:
            # The client reads its variables once, and writes some of its own.
            wandb.teardown()
            for name in [name for name in os.environ if name.startswith("WANDB_")]:
                del os.environ[name]
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self._read()
        if self.headers.get("Authorization") != "Basic " + b64encode(f"api:{KEY}".encode()).decode():
            self._answer({"errors": [{"message": "user is not logged in"}]}, 401)
        elif self.path.endswith("/file_stream"):
            self._answer(self.server.stream(self.path.split("/")[-2], json.loads(body)))
        elif self.path == "/graphql":
            asked = json.loads(body)
            operation = re.search(r"(?:query|mutation)\s+(\w+)", asked["query"])[1]
            self._answer({"data": self.server.graphql(operation, asked.get("variables") or {})})
        else:
            self._answer({}, 404)

    def do_PUT(self):
        self.server.files[unquote(self.path)] = self._read()
        self._answer({})

    def _read(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.received.append(self.path.encode() + b"\n" + body)
        return body

    def _answer(self, value, status=200):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    # For a test cluster, whose loopback is its own. Takes a folder and the trials, and serves until its input ends.
    server = StandIn(json.loads(sys.argv[2]))
    print(json.dumps(server.environment(Path(sys.argv[1]))), flush=True)
    sys.stdin.read()
    print(json.dumps({name: vars(run) for name, run in server.runs.items()}))
