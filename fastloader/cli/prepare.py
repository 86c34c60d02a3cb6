"""Turn text into token files."""

import argparse
import contextlib
import json
import re
import sys
from concurrent.futures import Executor
from typing import Any, cast

from fastloader.cli.arguments import add_storage_options
from fastloader.cli.preview import show_preview
from fastloader.corpus import Manifest
from fastloader.errors import BadValueError, StorageError, check_int, check_optional_int, require
from fastloader.prepare import prepare
from fastloader.prepare.processes import ProcessPool, usable_cores
from fastloader.text.encoding import DEFAULT_TOKENIZER
from fastloader.text.fill_in_middle import FillInMiddle
from fastloader.text.inputs import Named
from fastloader.text.readers import FORMATS

_ESCAPES = {"n": "\n", "t": "\t", "f": "\f", "0": "\0", "\\": "\\"}


def _unescape(text: str) -> str:
    return re.sub(r"\\([ntf0\\])", lambda match: _ESCAPES[match[1]], text)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"""{text!r} is not JSON. Write it like '{{"name": false}}'""") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="files, folders or globs, by path or URL, or hf://datasets/NAME")
    add("--out", metavar="DIR", help="the folder to write, or an s3://, gs:// or az:// URL")
    add("--preview", type=int, metavar="N", help="show what the first N documents would become, and write nothing")
    add(
        "--tokenizer",
        default=DEFAULT_TOKENIZER,
        help="bytes, a tiktoken or Hugging Face name, or a file (default: gpt2)",
    )
    add("--text-field", metavar="NAME", help="the field that holds a record's text")
    add(
        "--join-fields",
        dest="text_field",
        nargs="+",
        metavar="NAME",
        help="several fields to join, in place of --text-field",
    )
    add("--keep", action="extend", nargs="+", default=[], metavar="NAME", help="fields to store for each document")
    add("--format", choices=FORMATS, help="the type of the input files, whatever their names")
    add("--encoding", metavar="NAME", help="the encoding of files with no byte-order mark (default: UTF-8)")
    add("--separator", type=_unescape, metavar="TEXT", help=r"splits a text file into documents, for example '\n\n'")
    add("--max-documents", type=int, metavar="N", help="stop reading after this many documents")
    add("--sample", type=float, metavar="FRACTION", help="read only this share of the input files")
    add("--fim", nargs=3, metavar=("PREFIX", "MIDDLE", "SUFFIX"), help="fill in the middle, with these special tokens")
    add("--fim-rate", type=float, metavar="FRACTION", help="the share of documents that --fim cuts (default: 0.5)")
    add(
        "--fim-suffix-first",
        type=float,
        metavar="FRACTION",
        help="the share of those that start with the suffix (default: 0.5)",
    )
    add("--seed", type=int, default=0, metavar="N", help="decides the choices of --sample and --fim (default: 0)")
    add("--val", type=float, default=0.01, metavar="FRACTION", help="fraction for validation (default: 0.01)")
    add("--test", type=float, default=0.01, metavar="FRACTION", help="fraction for testing (default: 0.01)")
    add("--split-by", choices=("order", "hash"), default="order", help="split in order, or by a hash of the text")
    add("--chat", action="store_true", help="apply the chat template to conversations, and store a loss mask")
    add("--chat-template", metavar="FILE", help="a Jinja file or its text, in place of the tokenizer's template")
    add("--template-options", type=_json, metavar="JSON", help="variables for the chat template, as a JSON object")
    add("--mask-prompt", action="store_true", help="use no template, and store a mask of each record's answer")
    add("--preferences", action="store_true", help="read 'chosen' and 'rejected'; text needs --chat or --mask-prompt")
    add("--prompts", action="store_true", help="store each record up to its final reply, to generate from")
    add("--escape-special-tokens", action="store_true", help="with --chat, keep a special token in a message as text")
    add("--bos", action="store_true", help="put the start token before each document")
    add("--bos-token", metavar="TOKEN", help="put this token before each document")
    add("--eos-token", metavar="TOKEN", help="the end token, if the tokenizer does not define one")
    add("--strip", action=argparse.BooleanOptionalAction, default=True, help="remove white space around documents")
    add("--on-error", choices=("raise", "skip"), default="raise", help="stop at a bad record, or skip and count it")
    add("--overwrite", action="store_true", help="replace an existing corpus, once the new one is complete")
    add("--sharded", action="store_true", help="write many shards, without copying them into one train.bin")
    add("--workers", type=int, metavar="N", help="how many processes to use (default: one for each core)")
    add("--dask", metavar="ADDRESS", help="run on a Dask cluster whose workers can reach the inputs and DIR")
    add_storage_options(parser)
    add("--config", metavar="NAME", help="the configuration of a Hugging Face dataset")
    add("--split", metavar="NAME", help="the split of that dataset to read (default: train)")


class _ProgressBar:
    """A progress bar. Counts bytes if the whole input will be read and its size is known, and otherwise documents."""

    def __init__(self, stack: contextlib.ExitStack, max_documents: int | None) -> None:
        self._stack, self._max_documents = stack, max_documents
        self._bar: Any = None

    def __call__(self, n_bytes: int, total_bytes: int | None, n_documents: int) -> None:
        from tqdm import tqdm

        by_bytes = bool(total_bytes) and self._max_documents is None
        if self._bar is None:
            total, unit = (total_bytes, "B") if by_bytes else (self._max_documents, " documents")
            interval = 0.1 if sys.stderr.isatty() else 30
            self._bar = self._stack.enter_context(tqdm(total=total, unit=unit, unit_scale=True, mininterval=interval))
        self._bar.update((n_bytes if by_bytes else n_documents) - self._bar.n)


def table(manifest: Manifest) -> str:
    lines = [f"{'split':<6}{'documents':>14}{'tokens':>18}{'skipped':>12}"]
    lines += [
        f"{name:<6}{s.n_documents:>14,}{s.n_tokens:>18,}{s.n_skipped:>12,}" for name, s in manifest.splits.items()
    ]
    lines += [f"skipped {count:,}: {reason}" for reason, count in manifest.skipped.items()]
    if "file of unknown type" in manifest.skipped:
        lines.append("Skipped files are counted in one of the splits. To read files of any type, pass --format text.")
    lines += [f"altered {count:,}: {what}" for what, count in manifest.altered.items()]
    lines += [f"sampled {share:.2%} of the input"] if (share := manifest.settings.get("sampled_share")) else []
    tokenizer = manifest.tokenizer or "no recorded tokenizer"
    return "\n".join([*lines, f"{manifest.dtype} tokens of {tokenizer}, split by {manifest.split_by}"])


def _executor(stack: contextlib.ExitStack, dask: str | None, options: dict[str, Any]) -> Executor:
    if dask is None:
        options["workers"] = check_optional_int("--workers", options["workers"]) or usable_cores()
        return stack.enter_context(ProcessPool(options["workers"]))
    distributed = require("distributed", "--dask", "'dask[distributed]'")
    try:
        client = stack.enter_context(distributed.Client(dask, timeout=10))
    except (OSError, ValueError) as error:
        raise StorageError(f"Cannot reach a Dask scheduler at {dask} ({error}). Check the address.") from None
    return cast(Executor, client.get_executor(pure=False))


def _fim(options: dict[str, Any]) -> FillInMiddle | None:
    shares = {name: value for name in ("rate", "suffix_first") if (value := options.pop(f"fim_{name}")) is not None}
    if shares and not options["fim"]:
        raise BadValueError("--fim-rate and --fim-suffix-first need --fim PREFIX MIDDLE SUFFIX. Add that.")
    return FillInMiddle(*options["fim"], **shares) if options["fim"] else None


def run(inputs: list[str], dask: str | None, preview: int | None, storage_options: Any, **options: Any) -> None:
    options |= {"inputs": Named(inputs), "storage_options": dict(storage_options), "fim": _fim(options)}
    if preview is not None:
        show_preview(check_int("--preview", preview), **options)
        return
    if options["out"] is None:
        raise BadValueError("There is nowhere to write. Add --out DIR, or --preview N to write nothing.")
    with contextlib.ExitStack() as stack:
        executor = _executor(stack, dask, options)
        manifest = prepare(**options, executor=executor, progress=_ProgressBar(stack, options["max_documents"]))
    print(table(manifest))
