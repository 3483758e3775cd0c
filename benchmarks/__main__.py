"""Run one benchmark from the checkout's root: python -m benchmarks NAME [--help]"""

import ast
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.common.commands import RunFailedError

_HERE = Path(__file__).parent
# A file here, or a folder with a __main__.py, is a benchmark. It has a main(), and a tiny run in tests/benchmarks.
SOURCES = {path.stem: path for path in _HERE.glob("[a-z]*.py")}
SOURCES |= {path.parent.name: path for path in _HERE.glob("*/__main__.py")}


def usage() -> str:
    lines = [__doc__, ""]
    for name, path in sorted(SOURCES.items()):
        # Parsed, since importing them all takes many seconds.
        description = ast.get_docstring(ast.parse(path.read_bytes()))
        lines.append(f"  {name:19}{description.splitlines()[0]}")
    return "\n".join(lines)


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(usage())
        return
    if name not in SOURCES:
        sys.exit(f"error: no benchmark is named {name!r}. Choose from {', '.join(sorted(SOURCES))}")
    sys.argv = [f"python -m benchmarks {name}", *arguments]
    module = SOURCES[name].relative_to(_HERE.parent).with_suffix("")
    try:
        import_module(".".join(module.parts)).main()
    except RunFailedError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
