"""Defines the flags that several commands have in common."""

import argparse
import json
from typing import Any

from fastloader.io.remote.options import is_group


def _storage_option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:  # the error does not repeat the text, which may be a secret
        raise argparse.ArgumentTypeError("write each as KEY=VALUE, such as skip_signature=true")
    if not (is_group(name) or name == "client_options"):
        return name, value
    try:
        return name, json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"write the value of {name} as a JSON object") from None


def add_storage_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--storage-option",
        "--storage-options",
        dest="storage_options",
        type=_storage_option,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="profile, or an obstore keyword such as endpoint; may be repeated. Keep keys in the environment",
    )
