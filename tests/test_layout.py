import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src/loadstone"


def test_imports_point_down_the_list_in_the_architecture_page():
    table = (ROOT / "docs/architecture.md").read_text().partition("## Layout")[2].partition("## Decisions")[0]
    order = re.findall(r"^\| `(\w+)/`", table, re.MULTILINE)
    assert sorted(order) == sorted(path.parent.name for path in SOURCE.glob("*/__init__.py"))
    upward = [
        f"{path.relative_to(SOURCE)} imports {node.module}"
        for rank, package in enumerate(order)
        for path in (SOURCE / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.removeprefix("loadstone.").split(".")[0] in order[:rank]
    ]
    assert upward == []
