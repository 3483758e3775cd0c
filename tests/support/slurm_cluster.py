"""A real two-node Slurm, in namespaces of its own with only a loopback network."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock

SCRIPTS = Path(__file__).resolve().parents[2] / "slurm"
_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter")
_UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
_SEARCH_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
_ONE_AT_A_TIME = Path(tempfile.gettempdir(), "branchfit-test-cluster.lock")
_ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")


def wait_until(condition, seconds=600, explain=str):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s\n{explain()}"
        time.sleep(0.5)
    return result


class Cluster:
    """Commands run in `folder`, where jobs also leave their output."""

    def __init__(self, unshare, configuration, folder):
        self.folder = folder
        namespaces = f"/proc/{unshare}/ns"
        self._enter = ["nsenter", f"--net={namespaces}/net", f"--mount={namespaces}/mnt"]
        self._enter += [f"--pid={namespaces}/pid_for_children", f"--wd={folder}"]
        self._environment = {"SLURM_CONF": str(configuration), "PATH": _SEARCH_PATH, "GLOO_SOCKET_IFNAME": "lo"}
        self._environment |= {"GPUS_PER_NODE": "0", "CPUS_PER_RANK": "1"}

    def start(self, *words, env=None, **options):
        """Start a process on the cluster's network. It ends with the cluster at the latest."""
        environment = os.environ | self._environment | {key: str(value) for key, value in (env or {}).items()}
        return subprocess.Popen([*self._enter, *map(str, words)], env=environment, encoding="utf-8", **options)

    def run(self, *words, env=None, check=True):
        process = self.start(*words, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        done = subprocess.CompletedProcess(words, None, *process.communicate(timeout=600))
        done.returncode = process.returncode
        assert not check or done.returncode == 0, done.stderr
        return done

    def submit(self, *words, env=None):
        """Submit through the shipped `submit.sh`. Gives the job's id."""
        return self.run(SCRIPTS / "submit.sh", "--parsable", *words, env=env).stdout.strip()

    def job(self, job):
        """What `scontrol show job` says, such as JobState, ExitCode and Restarts. Name an array's task as ID_TASK."""
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job).stdout))

    def output(self):
        return "".join(f"== {path.name}\n{path.read_text('utf-8')}" for path in sorted(self.folder.glob("*.out")))

    def wait(self, job):
        """Wait for the job to end for good, through any requeue. Gives its last `job`."""
        return wait_until(lambda: (now := self.job(job))["JobState"] in _ENDED and now, explain=self.output)


@pytest.fixture
def slurm(tmp_path):
    """A cluster takes about a second to start, so each test has its own."""
    with running_cluster(tmp_path) as cluster:
        yield cluster


@contextmanager
def running_cluster(folder):
    if reason := _why_not():
        (pytest.fail if os.environ.get("BRANCHFIT_REQUIRE_SLURM") == "1" else pytest.skip)(reason)
    # The path of a socket has to be short.
    with FileLock(_ONE_AT_A_TIME, timeout=3600), tempfile.TemporaryDirectory(prefix="slurm-") as state:
        configuration = Path(state, "slurm.conf")
        words = [*_UNSHARE, "bash", Path(__file__).with_suffix(".sh"), state]
        environment = {"SLURM_CONF": str(configuration), "PATH": _SEARCH_PATH}
        with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as daemons:
            assert daemons.stdout.readline() == b"ready\n", "Slurm did not start"
            yield Cluster(daemons.pid, configuration, folder)


def _why_not():
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_SEARCH_PATH)]:
        return f"needs Slurm (Debian: slurmctld slurmd slurm-client munge iproute2), and {missing[0]} is not installed"
    if subprocess.run([*_UNSHARE, "true"], capture_output=True, timeout=60).returncode:
        return "needs root, to start Slurm in namespaces of its own"
    return None
