"""A sweep's record, as a journal that processes on a shared disk append to."""

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock

STUDY = "sweep"


def open_journal(path: str) -> JournalStorage:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    # The default lock is a symbolic link, which Windows does not let users make.
    return JournalStorage(JournalFileBackend(path, JournalFileOpenLock(path)))
