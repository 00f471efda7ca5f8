"""The modules of `ulna` import each other in one direction only."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import ulna


def import_graph(package):
    """The modules that each module imports, in functions and for type checking too."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts): path
        for path in package.rglob("*.py")
    }
    modules = {name.removesuffix(".__init__") for name in paths}
    graph = {}
    for name, path in paths.items():
        imported = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                parents = name.split(".")[: -node.level] if node.level else []
                base = ".".join([*parents, *filter(None, [node.module])])
                wanted = (f"{base}.{alias.name}" for alias in node.names)
                imported.update(each if each in modules else base for each in wanted)
        module = name.removesuffix(".__init__")
        graph[module] = sorted(imported & modules - {module})
    return graph


def find_cycle(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


def test_no_modules_import_each_other():
    graph = import_graph(Path(ulna.__file__).parent)
    cycle = find_cycle(graph)
    assert cycle is None, " imports ".join(cycle)


@pytest.mark.parametrize(
    "hidden",
    [
        "def f():\n    from p.a import x",
        "def f():\n    import p.a",
        "if TYPE_CHECKING:\n    from p import a",
        "from . import a",
    ],
)
def test_a_hidden_cycle_is_found(tmp_path, hidden):
    package = tmp_path / "p"
    package.mkdir()
    for name, text in {"__init__": "", "a": "import p.b", "b": hidden}.items():
        (package / f"{name}.py").write_text(text)
    assert set(find_cycle(import_graph(package))) == {"p.a", "p.b"}


def test_arithmetic_on_values_needs_no_other_import():
    script = """
import sys
from ulna.ir.nodes import Value
from ulna.ir.types import FLOAT32, TensorType
assert "ulna.ops" not in sys.modules
x = Value(TensorType((2, 2), FLOAT32))
print(*(y.node.op.name for y in (1 - x, -x, x > 0, ~(x < 0), x @ x, x[:1])))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["Sub", "Neg", "Less", "Not", "MatMul", "Slice"], done.stderr
