"""A quicker start for the commands that import large libraries."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports() -> Iterator[None]:
    """What an import makes is never garbage, yet Python would search it again and again, and once more at exit."""
    modules, was_enabled = len(sys.modules), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
            # For what the command imports later, such as scikit-learn.
            atexit.register(gc.freeze)
        if was_enabled:
            gc.enable()
