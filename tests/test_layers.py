"""Imports point down the list of layers, never up."""

import ast
import sys

import pytest

from helpers import ROOT

# Top first: each layer, and the libraries that it may import when it is loaded.
LAYERS = {
    "fastloader.cli": {"jax"},
    "fastloader.streaming": {"grain"},
    "fastloader.loader": {"grain", "jax"},
    "fastloader.iterators": {"grain"},
    "fastloader.prepare": {"orjson"},
    "fastloader.samplers": set(),
    "fastloader.corpus": set(),
    "fastloader.tokenizers": set(),
    "fastloader.errors": set(),
    "fastloader_kernels": {"numba", "llvmlite"},
}
SOURCES = [path for folder in ("fastloader", "kernels") for path in sorted((ROOT / folder).rglob("*.py"))]


def layer_of(module):
    return next((layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")), None)


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    below, checked = list(LAYERS)[list(LAYERS).index(layer) :], 0
    for path in SOURCES:
        if layer_of(".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("kernels.")) == layer:
            tree, checked = ast.parse(path.read_text()), checked + 1
            eager = set(imports(tree.body))
            for module in imports(ast.walk(tree)):
                package = module.partition(".")[0]
                assert "._src" not in module, path
                if package.startswith("fastloader"):
                    assert layer_of(module) in below or layer == "fastloader.cli", (path, module)
                elif module in eager or package in ("jax", "grain") or layer == "fastloader_kernels":
                    assert package in {*sys.stdlib_module_names, "numpy", *LAYERS[layer]}, (path, module)
    assert checked
