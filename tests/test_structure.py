"""Rules for the source as a whole."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import perseus

ROOT = Path(perseus.__file__).parent
TREES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): (
        ast.parse(path.read_text())
    )
    for path in ROOT.rglob("*.py")
}
LAYERS = ["compat", "ops", "reducer", "sync", "algorithms", "optim", "horovod"]


def imports_of(module):
    """Also those inside functions, and those for annotations."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names if each.name in TREES)
        elif isinstance(node, ast.ImportFrom) and node.module in TREES:
            names = (f"{node.module}.{each.name}" for each in node.names)
            yield from (name if name in TREES else node.module for name in names)


def test_no_import_cycle():
    # Every module imports the top package, by being in it.
    graph = {module: set(imports_of(module)) - {module, "perseus"} for module in TREES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_imports_point_down_the_layers():
    def layer(module):
        name = module.removeprefix("perseus.torch.").partition(".")[0]
        return LAYERS.index(name) if name in LAYERS else None

    upward = [
        (module, target)
        for module in TREES
        for target in imports_of(module)
        if None not in (layer(module), layer(target)) and layer(target) > layer(module)
    ]
    assert upward == [("perseus.torch.optim", "perseus.torch.horovod.sharded")]


def test_the_runtime_stands_on_the_rendezvous_and_that_on_the_transport():
    order = ["transport", "rendezvous", "runtime", "launch", "torch"]

    def layer(module):
        name = f"{module}.".split(".")[1]
        return order.index(name) if name in order else -1

    lower = [module for module in TREES if 0 <= layer(module) <= order.index("runtime")]
    assert not [(x, target) for x in lower for target in imports_of(x) if layer(target) > layer(x)]


def test_the_runtime_imports_no_torch():
    modules = ", ".join(each for each in TREES if each.startswith("perseus.runtime."))
    script = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


def private_names_used(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") not in ("self", "cls"):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            yield from (*node.module.split("."), *(each.name for each in node.names))
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr"):
            yield str(getattr(node.args[1], "value", ""))


def names_defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", None) or getattr(node, "id", None)


def test_only_compat_has_private_names_of_torch():
    trees = {m: t for m, t in TREES.items() if m.startswith("perseus.torch.") and "compat" not in m}
    ours = {"_extensions", "_make"}.union(*map(names_defined, trees.values()))
    foreign = {
        (module, name)
        for module, tree in trees.items()
        for name in private_names_used(tree)
        if name.startswith("_") and not name.startswith("__") and name not in ours
    }
    assert not foreign
