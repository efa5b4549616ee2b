"""Which part may import which, and that all parts are packaged."""

import ast
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import pytest

import liverange

ROOT = Path(__file__).parents[1]
PACKAGES = {"planner": "liverange", "ir": "liverange.ir", "frontends": "liverange.frontends"}
SETUP = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
# Errors, progress and files know nothing of graphs.
UTILITIES = ("liverange.ir.errors", "liverange.ir.progress", "liverange.ir.files")


def module_name(path):
    top, *rest = path.relative_to(ROOT).with_suffix("").parts
    return ".".join([PACKAGES[top], *rest]).removesuffix(".__init__")


def sources(*folders):
    return [path for folder in folders for path in sorted((ROOT / folder).rglob("*.py"))]


def imports(path):
    """Every name that a file imports, within functions too."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def is_within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("ir", ["liverange.ir"]),
        ("frontends", ["liverange.ir", "liverange.frontends"]),
        ("planner", ["liverange"]),
        ("planner/formulas", ["liverange.formulas", *UTILITIES]),
        ("planner/schedule", ["liverange.schedule", *UTILITIES]),
        ("planner/arena", ["liverange.arena", *UTILITIES]),
    ],
)
def test_import_directions(folder, allowed):
    assert sources(folder)
    strays = [
        f"{path.relative_to(ROOT)}: {name}"
        for path in sources(folder)
        for name in imports(path)
        if is_within(name, "liverange", *PACKAGES) and not is_within(name, *allowed)
    ]
    assert strays == []


def test_the_utilities_import_nothing_of_the_graph_side():
    paths = [path for path in sources("ir") if module_name(path) in UTILITIES]
    names = [name for path in paths for name in imports(path)]
    own = [name for name in names if name.split(".")[0] not in sys.stdlib_module_names]
    assert len(paths) == len(UTILITIES)
    assert all(is_within(name, *UTILITIES) for name in own)


def test_every_folder_of_source_is_a_listed_package():
    folders = {path.parent for path in sources(*PACKAGES)}
    assert sorted(SETUP["packages"]) == sorted(module_name(f / "__init__.py") for f in folders)
    assert all((folder / "__init__.py").is_file() for folder in folders)
    assert SETUP["package-dir"] == {name: folder for folder, name in PACKAGES.items()}


def test_every_data_file_is_packaged():
    packages = [path.parent for path in sources(*PACKAGES) if path.name == "__init__.py"]
    patterns = SETUP["package-data"]["*"]
    packaged = {path for p in packages for pattern in patterns for path in p.glob(pattern)}
    files = {path for top in PACKAGES for path in (ROOT / top).rglob("[!.]*") if path.is_file()}
    assert {path for path in files if path.suffix not in (".py", ".pyc")} <= packaged


def test_every_module_imports_and_has_what_it_exports():
    for path in sources(*PACKAGES):
        module = import_module(module_name(path))
        assert [n for n in getattr(module, "__all__", ()) if not hasattr(module, n)] == []


def test_the_three_lists_of_public_names_agree():
    lazy = {
        f"liverange.{module}.{name}"
        for module, names in liverange._EXPORTS.items()
        for name in names
    }
    typed = {name for name in imports(ROOT / "planner/__init__.py") if is_within(name, "liverange")}
    assert lazy == typed
    assert sorted(name.rpartition(".")[2] for name in lazy) == sorted(liverange.__all__)


def test_no_module_hides_a_public_name():
    """Importing `liverange.plan`, were there one, would replace the function of that name."""
    parts = {module_name(path).removeprefix("liverange.") for path in sources(*PACKAGES)}
    assert parts.isdisjoint(liverange.__all__)
