"""Read a sweep's or a comparison's file into its schema."""

from pathlib import Path
from typing import TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from branchfit.errors import BranchFitError
from branchfit.files import shipped
from branchfit.spec import first_problem

_LARGEST_FILE = 1_000_000

Schema = TypeVar("Schema", bound=BaseModel)


def read_yaml(path: Path, schema: type[Schema], kind: str, folder: str) -> Schema:
    """If no file is at `path`, it may name one that is shipped in `folder`."""
    if not path.is_file():
        path = _shipped_file(path, kind, folder)
    if path.stat().st_size > _LARGEST_FILE:
        raise BranchFitError(f"{path} is over the limit of 1 MB for a {kind} file: check that it is the right file")
    try:
        return schema.model_validate(yaml.load(path.read_bytes(), _NoRepeats))
    except yaml.YAMLError as error:
        raise BranchFitError(f"{path} is not valid YAML: {' '.join(str(error).split())[:200]}") from None
    except ValidationError as error:
        raise BranchFitError(f"{path}: {first_problem(error)}") from None


def _shipped_file(path: Path, kind: str, folder: str) -> Path:
    files = sorted(shipped(folder).glob("*.yaml"))
    for file in files:
        if path in (Path(file.stem), Path(file.name), Path(folder, file.name)):
            return file
    names = ", ".join(file.stem for file in files)
    raise BranchFitError(f"no {kind} file is at {str(path)!r}: check the path, or name one of {names}")


class _NoRepeats(yaml.SafeLoader):
    """PyYAML would keep only the last of two entries with one name."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.YAMLError(f"{key.value!r} stands twice, the second time at line {key.start_mark.line + 1}")
            seen.add(key.value)
        super().flatten_mapping(node)
