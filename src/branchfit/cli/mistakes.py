"""A user's mistake gets one line and a non-zero exit, with no traceback."""

import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from branchfit.console import log, show_messages
from branchfit.errors import BranchFitError
from branchfit.run.stop import Stopped


@contextmanager
def one_line_errors() -> Iterator[None]:
    show_messages()
    try:
        yield
    except BrokenPipeError:
        # The reader, `head` say, has had enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
    except Stopped as stopped:
        sys.exit(stopped.reason.exit_code)
    except BranchFitError as error:
        log.error(str(error))
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        # Torch reports it as a RuntimeError, in each device's own words.
        if isinstance(error, RuntimeError) and not re.search(
            "out of memory|allocate memory|not enough memory", str(error)
        ):
            raise
        log.error(
            "out of memory: raise trainer.accumulate_grad_batches, or lower trainer.token_budget or "
            "schedule.grad_tokens for a classifier and schedule.batch_size for a language model. "
            "To predict, use --device cpu or shorter texts"
        )
        sys.exit(1)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error)
        fix = (
            "free some space, or move out= or cache= to another disk" if full else "check the path and its permissions"
        )
        log.error(f"{error}: {fix}")
        sys.exit(1)
