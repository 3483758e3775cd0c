"""`branchfit cache`."""

from typing import Annotated

from typer import Option, Typer

commands = Typer()


@commands.command()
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
