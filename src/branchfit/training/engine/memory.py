"""The allocator's settings for training an encoder on a CPU."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the system, and clearing it again takes a tenth of a step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(most_mappings, 0)
