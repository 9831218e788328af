import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src/loadstone"
TABLE = (ROOT / "docs/architecture.md").read_text().partition("## Layout")[2].partition("## Decisions")[0]
PACKAGES = re.findall(r"^\| `(\w+)/`", TABLE, re.MULTILINE)
ENTRANCES = ("__init__", "__main__")
MODULE_NAME = re.compile(r"loadstone(\.\w+)+")


def rank(part):
    """The package itself and its command are above the list, and the small modules that all share are below it."""
    if part in PACKAGES:
        return PACKAGES.index(part)
    return len(PACKAGES) if (SOURCE / f"{part}.py").exists() and part not in ENTRANCES else -1


def imported(source, package):
    """Wherever the import stands. A module's name in a string counts too: it is for importlib, or for a new process."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom():
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)
            case ast.Attribute(ast.Name("loadstone"), attribute) if not attribute.startswith("__"):
                yield f"loadstone.{attribute}"
            case ast.Constant(str(text)) if name := MODULE_NAME.match(text):
                yield name[0]


def upward(source, path):
    own, package = rank(path.parts[0].removesuffix(".py")), ".".join(["loadstone", *path.parent.parts])
    ours = (name for name in imported(source, package) if name.startswith("loadstone."))
    return [name for name in ours if rank(name.split(".")[1]) < own]


def test_the_architecture_page_lists_every_package():
    assert sorted(PACKAGES) == sorted(path.parent.name for path in SOURCE.glob("*/__init__.py"))


def test_imports_point_down_the_list_in_the_architecture_page():
    found = {str(path): upward(path.read_text(), path.relative_to(SOURCE)) for path in SOURCE.rglob("*.py")}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("text/a.py", "from loadstone.engine.engine import Engine"),
        ("text/a.py", "import loadstone.engine.engine as e"),
        ("text/a.py", "from loadstone import engine"),
        ("text/a.py", "from loadstone import LLM"),
        ("text/a.py", "import loadstone\nloadstone.LLM"),
        ("text/calls/a.py", "from ...engine import engine"),
        ("text/a.py", "def f():\n    from loadstone.engine import engine"),
        ("text/a.py", "if TYPE_CHECKING:\n    from loadstone.engine import engine"),
        ("text/a.py", "importlib.import_module(f'loadstone.cli.{command}')"),
        ("errors.py", "from loadstone.checkpoint import printable"),
    ],
)
def test_each_way_to_import_upward_is_seen(path, source):
    assert upward(source, Path(path))
