"""Locks that end with their holder, also on a shared disk that has no `flock`."""

import errno
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, SoftFileLease

_LEASE_SECONDS = 60.0
"""Long enough for a busy holder to renew it, and for NFS to show that to other nodes."""
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def locked(path: Path, timeout: float = -1) -> Iterator[None]:
    """Raises `TimeoutError` if another process still holds it after `timeout` seconds. By default it waits."""
    with ExitStack() as stack:
        try:
            # The library's own fallback is a marker, which a process killed on another node leaves for good.
            stack.enter_context(FileLock(path, timeout=timeout, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            stack.enter_context(_lease(path.with_name(f"{path.name}.lease"), timeout))
        yield


def _lease(path: Path, timeout: float) -> SoftFileLease:
    """A lease is taken over only after it was watched for its whole length, which is worth it if it looks dead."""
    with suppress(FileNotFoundError):
        if timeout >= 0 and time.time() - path.stat().st_mtime > _LEASE_SECONDS / 2:
            timeout += 1.5 * _LEASE_SECONDS
    return SoftFileLease(path, lease_duration=_LEASE_SECONDS, heartbeat_interval=_LEASE_SECONDS / 12, timeout=timeout)
