"""The check that every rank can write to a folder, sees the same one, and respects the others' locks in it."""

import os
import shutil
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

from rich.filesize import decimal

from branchfit.cache import cache_folder
from branchfit.doctor.check import Finding, Site, failed, passed
from branchfit.locks import locked


def shared_folder(key: str, site: Site) -> Finding:
    settings, ranks = site.settings, site.ranks
    folder = (cache_folder(settings.cache) if key == "cache" else Path(settings.out or "runs").expanduser()).absolute()
    # A run would create it, and a check should leave nothing behind.
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    probe = nearest / ranks.all_gather(f".doctor-{uuid.uuid4().hex}")[0]
    with ExitStack() as stack:
        error = None
        if ranks.is_global_zero:
            try:
                probe.mkdir()
                stack.callback(shutil.rmtree, probe, ignore_errors=True)
                stack.enter_context(locked(probe / "lock"))
            except OSError as refusal:
                error = refusal.strerror
        if error := ranks.all_gather(error)[0]:
            return failed(f"cannot write to {folder} ({error}): set {key}= to a folder that you can write to")
        finding = _shared(key, folder, probe, site)
        ranks.barrier()
    return finding


def _shared(key: str, folder: Path, probe: Path, site: Site) -> Finding:
    """While rank 0 holds the lock in `probe`."""
    deadline = time.monotonic() + site.patience
    while not os.path.exists(probe):
        if time.monotonic() > deadline:
            return failed(f"{folder} is not the folder that rank 0 has: set {key}= to one on a shared disk")
        time.sleep(0.2)
    try:
        (probe / str(site.ranks.rank)).write_bytes(b"written")
        with suppress(TimeoutError), locked(probe / "lock", timeout=0):
            return failed(
                f"a lock in {folder} does not keep others out: mount the disk with locks that span nodes "
                f"(Lustre's flock, not localflock; NFS without nolock), or set {key}= to another"
            )
        state = "is shared" if site.ranks.world_size > 1 else "can be written"
        return passed(f"{folder} {state}, holds locks, and has {decimal(shutil.disk_usage(probe).free)} free")
    except OSError as error:
        return failed(f"cannot write to {folder} ({error.strerror}): set {key}= to a folder that you can write to")
