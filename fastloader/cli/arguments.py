"""Defines the flags that several commands have in common."""

import argparse


def _storage_option(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:  # the error does not repeat the text, which may be a secret
        raise argparse.ArgumentTypeError("write each as KEY=VALUE, such as skip_signature=true")
    return name, value


def add_storage_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--storage-option",
        "--storage-options",
        dest="storage_options",
        type=_storage_option,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a keyword of obstore's store, such as endpoint; may be repeated. Keep keys in the environment",
    )
