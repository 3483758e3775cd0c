"""`branchfit cache`, `branchfit init` and `branchfit doctor`, which look after a machine or a cluster."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from branchfit.console import log
from branchfit.files import atomic, shipped


def cache(
    clear: Annotated[bool, Option("--clear", help="Delete it. Wait until no run is using it.")] = False,
    folder: Annotated[
        str | None, Option("--cache", envvar="BRANCHFIT_CACHE", metavar="FOLDER", help="As given to cache=.")
    ] = None,
) -> None:
    """Show where the cache is and how large, or clear it."""
    from rich.filesize import decimal

    from branchfit.cache import cache_folder, entries, size
    from branchfit.console import printable
    from branchfit.files import remove

    root = cache_folder(folder)
    print(printable(str(root)))
    for part, found in entries(root).items():
        print(f"{part:<12}{decimal(sum(map(size, found))):>10}{'  cleared' if clear else ''}")
        for entry in found if clear else ():
            remove(entry)


def init(folder: Annotated[Path, Argument(metavar="[DIR]", help="Where to write them.")] = Path()) -> None:
    """Write out the Slurm scripts and the sweep files, for you to edit. No file is replaced."""
    folder = folder.expanduser()
    for name in ("slurm", "sweeps"):
        for source in sorted(shipped(name).rglob("*")):
            if source.is_file() and source.suffix != ".pyc":
                _copy(source, folder / name / source.relative_to(shipped(name)))
    log.info(f"The files are in {folder / 'slurm'} and {folder / 'sweeps'}. Next, edit {folder / 'slurm' / 'site.sh'}")


def _copy(source: Path, target: Path) -> None:
    if not target.exists():
        with atomic(target) as scratch:
            scratch.touch(0o777 if source.suffix == ".sh" else 0o666)
            scratch.write_bytes(source.read_bytes())
    elif target.read_bytes() != source.read_bytes():
        log.info(f"Kept your {target}, which differs from the shipped one")


def doctor(
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Your jobs' settings, such as out=, cache=, logger=.")
    ] = None,
    timeout: Annotated[float, Option(min=1, metavar="SECONDS", help="The longest that one check may take.")] = 60,
) -> None:
    """Check this machine for training or, under srun or torchrun, all of a job's. It exits with 1 if a check fails."""
    from branchfit.doctor.examination import examine
    from branchfit.settings.compose import compose_settings

    examine(compose_settings(overrides or []), timeout)
