"""Imports point down the list of layers and form no cycle, and no package uses another's private members."""

import ast
import graphlib
import sys

import pytest

from helpers import ROOT

# Top first: each layer, and the libraries that it may import when it is loaded.
LAYERS = {
    "fastloader.cli": {"jax"},
    "fastloader.streaming": {"grain"},
    "fastloader.loader": {"grain", "jax"},
    "fastloader.iterators": {"grain"},
    "fastloader.prepare": set(),
    "fastloader.text": {"orjson"},
    "fastloader.audio": {"jax"},
    "fastloader.samplers": set(),
    "fastloader.corpus": set(),
    "fastloader.tokenizers": set(),
    "fastloader.io": {"platformdirs"},
    "fastloader.state": set(),
    "fastloader.fixed": set(),
    "fastloader.ranges": set(),
    "fastloader.arrays": set(),
    "fastloader.errors": set(),
    "fastloader.pickling": set(),
    "fastloader_kernels": {"numba", "llvmlite"},
}
BOTH = {"fastloader.loader", "fastloader.streaming"}
LIBRARY_INTERNALS = {
    "_replace",
    "_asdict",
    "_register_atexit",
    "_getvalue",
    "_CHUNK_SIZE",
    "_pat_str",
    "_mergeable_ranks",
    "_special_tokens",
}
SOURCES = [path for folder in ("fastloader", "kernels") for path in sorted((ROOT / folder).rglob("*.py"))]


def layer_of(module):
    return next((layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")), None)


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("kernels.").removesuffix(".__init__")


TREES = {module_of(path): ast.parse(path.read_text()) for path in SOURCES}


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    below, checked = list(LAYERS)[list(LAYERS).index(layer) :], 0
    for path, tree in TREES.items():
        if layer_of(path) == layer:
            checked += 1
            eager = set(imports(tree.body))
            for module in imports(ast.walk(tree)):
                package = module.partition(".")[0]
                assert "._src" not in module, path
                if package.startswith("fastloader"):
                    assert layer_of(module) in below or layer == "fastloader.cli", (path, module)
                elif module in eager or package in ("jax", "grain") or layer == "fastloader_kernels":
                    assert package in {*sys.stdlib_module_names, "numpy", *LAYERS[layer]}, (path, module)
    assert checked


def own_imports(tree):
    """The project's modules that a file imports anywhere, even in a function or only for type checking."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (
                f"{node.module}.{a.name}" if f"{node.module}.{a.name}" in TREES else node.module for a in node.names
            )
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_import_cycle_between_files():
    graph = {module: set(own_imports(tree)) & TREES.keys() for module, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_the_loader_and_the_streams_do_not_depend_on_each_other():
    for module, tree in TREES.items():
        assert {layer_of(module), *map(layer_of, own_imports(tree))} & BOTH != BOTH or layer_of(module) in (
            None,
            "fastloader.cli",
        ), module


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own(node):
            yield node.attr


def is_own(attribute):
    return ast.unparse(attribute.value) in ("self", "cls", "super()")


def foreign_private_members(tree):
    own = {*defined_in(tree), *LIBRARY_INTERNALS}
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and is_private(node.attr))
    return [ast.unparse(node) for node in attributes if node.attr not in own and not is_own(node)]


def test_assigning_to_a_private_attribute_does_not_define_it():
    tree = ast.parse("class A:\n def f(self, other):\n  self._mine = other._mine\n  library._theirs = 1")
    assert foreign_private_members(tree) == ["library._theirs"]


@pytest.mark.parametrize("module", TREES)
def test_private_members_stay_in_their_file(module):
    """A subclass may use its base's, through `self`. Only the kernels share private modules, among themselves."""
    assert foreign_private_members(TREES[module]) == []
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fastloader"):
            assert not any(is_private(alias.name) for alias in node.names), ast.unparse(node)
            assert layer_of(module) == layer_of(node.module) or "._" not in node.module, ast.unparse(node)


def test_the_internals_of_libraries_that_are_used_are_documented():
    page = (ROOT / "docs" / "contributing.md").read_text()
    assert [name for name in LIBRARY_INTERNALS - {"_replace", "_asdict"} if name not in page] == []
