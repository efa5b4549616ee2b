"""Which part may import which, and that all parts are packaged."""

import ast
import graphlib
import re
import tomllib
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest

import liverange

ROOT = Path(__file__).parents[1]
PACKAGES = {"planner": "liverange", "ir": "liverange.ir", "frontends": "liverange.frontends"}
SETUP = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]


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


# Each may import only those on the lines above its own.
LAYERS = [
    ["support"],
    ["ir"],
    ["frontends"],
    ["solvers"],
    ["analysis"],
    ["transforms"],
    ["jobs"],
    ["runtimes"],
    ["formulas"],
    ["frameworks"],
    ["results"],
    ["commands"],
    ["report"],
    ["cli", "ui"],
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}
MODULES = {module_name(path): path for path in sources(*PACKAGES)}


@cache
def own_imports(module):
    """The modules of ours that it names. The package itself imports nothing until it is used."""
    names = [name for name in imports(MODULES[module]) if is_within(name, "liverange")]
    return {name if name in MODULES else name.rpartition(".")[0] for name in names} - {"liverange"}


def test_a_part_imports_only_the_parts_below_it():
    def part(module):
        return module.split(".")[1]

    pairs = [(a, b) for a in MODULES if a != "liverange" for b in own_imports(a)]
    crossing = [(a, b) for a, b in pairs if part(a) != part(b)]
    assert len(crossing) > 100
    strays = [(a, b) for a, b in crossing if LEVELS[part(a)] <= LEVELS[part(b)]]
    assert [pair for pair in strays if pair[0] != "liverange.cli.ui"] == []


def test_the_planner_has_no_circle_of_imports():
    planner = [m for m in MODULES if m != "liverange" and not is_within(m, "liverange.ir")]
    graphlib.TopologicalSorter({module: own_imports(module) for module in planner}).prepare()
    assert [path.name for path in (ROOT / "planner").glob("*.py")] == ["__init__.py"]


@pytest.mark.parametrize("part", ["formulas", "solvers"])
def test_the_searches_and_the_closed_forms_know_no_graphs(part):
    found = {name for m in MODULES if is_within(m, f"liverange.{part}") for name in own_imports(m)}
    assert found
    assert [
        name for name in found if not is_within(name, f"liverange.{part}", "liverange.support")
    ] == []


def test_transforms_know_no_frontend_and_the_calculator_no_mirror():
    for part, other in (("transforms", "frontends"), ("formulas", "formulas._mirror")):
        modules = [m for m in MODULES if is_within(m, f"liverange.{part}") and "._" not in m]
        found = {name for module in modules for name in own_imports(module)}
        assert [n for n in found - {"liverange.formulas._mirror"} if f".{other}." in n] == []


def test_reports_read_nothing_private():
    for path in sources("planner/report"):
        nodes = (n for n in ast.walk(ast.parse(path.read_text("utf-8"))))
        reads = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
        assert [text for text in reads if re.search(r"(?<!self)\._(?!replace)[a-z]", text)] == [], (
            path
        )


def test_only_the_charts_of_a_report_reach_behind_a_result():
    builders = (ROOT / "planner/report").glob("*.py")
    assert [path.name for path in builders if ".basis" in path.read_text("utf-8")] == []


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
    """But for those that need torch, which tests/torch imports."""
    for path in sources(*PACKAGES):
        needs_torch = ("frontends.torch", "frontends.dry_run.child", "commands.traced")
        if is_within(module_name(path).removeprefix("liverange."), *needs_torch):
            continue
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
