"""Prints pip constraints that hold each dependency of users to the lowest version that pyproject.toml declares."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in project["dependencies"] + extras["datasets"] + extras["dask"]:
    name, version = requirement.split(">=")
    print(f"{name.partition('[')[0]}=={version}")
