from support.runs import ROOT


def test_no_package_has_more_than_15_files_at_one_level():
    sizes = {marker.parent: len(list(marker.parent.glob("*.py"))) - 1 for marker in (ROOT / "src").rglob("__init__.py")}
    assert sizes and {package: size for package, size in sizes.items() if size > 15} == {}
