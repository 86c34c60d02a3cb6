"""Prints the requirements of the tests, with each of users' dependencies at the lowest version that we declare.

`datasets` needs newer libraries than the rest do, so it is left out, and is all that is printed with that argument.
"""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
floors = extras["datasets"] if "datasets" in sys.argv else project["dependencies"] + extras["dask"]
for requirement in floors:
    name, version = requirement.split(">=")  # fails on a dependency that declares no floor
    print(f"{name}=={version}")
if "datasets" not in sys.argv:
    print(*(tool for tool in extras["test"] if not tool.startswith("fastloader")), sep="\n")
