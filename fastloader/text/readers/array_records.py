"""Reads ArrayRecord files of `tf.Example`, JSON or text, with the reader and the protobuf that Grain installs."""

import contextlib
import functools
import os
import re
import tempfile
from collections import Counter
from typing import Any

from fastloader.corpus.tokenized import FIELDS, IDS
from fastloader.errors import require
from fastloader.text.readers.arrow import on_disk
from fastloader.text.readers.base import MAX_RECORD, Fault, OpenInput, Records, Wanted, too_large
from fastloader.text.readers.jsons import parse_line

_JSON_OBJECT = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"[^"\n]*"\s*:')
_BINARY = re.compile(rb"[\0-\x08]")
_VOTERS = 16
_DECODE_THEM = "Decode the records yourself and pass them as an iterable"
_OTHER_NAMES_OF_IDS = ("text", "ids", "tokens", "token_ids", "targets")
_ALWAYS_LISTS = (*FIELDS, "_ids", "_mask", "seq_lengths", "seq_start_id")
# The layout of tf.Example. A map is a repeated key and value, and each kind of list has the same shape.
_SCHEMA = """
name: "example.proto"
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
message_type { name: "Features" field { name: "entries" number: 1 type_name: "Entry" label: LABEL_REPEATED } }
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_BYTES }
  field { name: "feature" number: 2 type_name: "Feature" }
}
message_type {
  name: "Feature"
  field { name: "strings" number: 1 type_name: "Strings" }
  field { name: "floats" number: 2 type_name: "Floats" }
  field { name: "ints" number: 3 type_name: "Ints" }
}
message_type { name: "Strings" field { name: "value" number: 1 type: TYPE_BYTES label: LABEL_REPEATED } }
message_type { name: "Floats" field { name: "value" number: 1 type: TYPE_FLOAT label: LABEL_REPEATED } }
message_type { name: "Ints" field { name: "value" number: 1 type: TYPE_INT64 label: LABEL_REPEATED } }
"""


@functools.cache
def _protobuf(module: str) -> Any:
    return require(f"google.protobuf.{module}", "ArrayRecord input", "protobuf")


@functools.cache
def _example_class() -> Any:
    """Its pool is private, so it cannot clash with TensorFlow's definition."""
    pool = _protobuf("descriptor_pool").DescriptorPool()
    pool.Add(_protobuf("text_format").Parse(_SCHEMA, _protobuf("descriptor_pb2").FileDescriptorProto()))
    return _protobuf("message_factory").GetMessageClass(pool.FindMessageTypeByName("Example"))


def _entries(data: bytes) -> Any:
    """Returns the features of a `tf.Example`, and none for anything else."""
    with contextlib.suppress(_protobuf("message").DecodeError):
        return _example_class().FromString(data).features.entries
    return ()


def _kind_of(reader: Any) -> str:
    """Tells what the records are from the first few, so that one damaged record does not decide it."""
    votes: Counter[str] = Counter()
    with contextlib.closing(reader), contextlib.suppress(RuntimeError, IndexError):  # reading reports the damage
        for data in (reader.read() for _ in range(min(reader.num_records(), _VOTERS))):
            if any(entry.feature.ListFields() for entry in _entries(data)):
                return "example"
            if data.strip():
                votes["json" if _JSON_OBJECT.match(data) else "text"] += 1
    return max(votes, key=votes.__getitem__, default="text")


def _text_or_json(infile: OpenInput, data: bytes, kind: str) -> Any:
    if len(data) > MAX_RECORD:
        return too_large()
    if kind == "text" and _BINARY.search(data, 0, 64):
        return Fault("not text", f"the record starts with {data[:20]!r}. {_DECODE_THEM}")
    try:
        text = data.decode(infile.given_encoding or "utf-8").removeprefix("\ufeff")
    except UnicodeError as error:
        return Fault(
            "invalid text", f"{error}. Name the encoding with encoding= (--encoding). {_DECODE_THEM} if they are binary"
        )
    if kind == "text" or not text.strip():
        return text
    if isinstance(record := parse_line(infile, text), Fault):
        record.detail += ". If the records are text, pass format='text' (--format text)"
    return record


def _example(data: bytes, wanted: Wanted) -> dict[str, Any] | Fault:
    """Every feature is a list. One of a single value becomes that value, unless it holds ids or runs beside them."""
    if not (entries := _entries(data)):
        return Fault("not a tf.Example", f"the record starts with {data[:20]!r}. {_DECODE_THEM}")
    features = {entry.key.decode(errors="replace"): entry.feature for entry in entries}
    # MaxText keeps ids in its text column. Beside `inputs`, `targets` is only the answer.
    found = [name for name in _OTHER_NAMES_OF_IDS if name in features and features[name].HasField("ints")]
    if (found := [name for name in found if name not in wanted.others]) and features.keys().isdisjoint((IDS, "inputs")):
        if wanted.instead or IDS in wanted.text:
            features[IDS] = features.pop(found[0])
        elif wanted.text == (found[0],):
            return Fault("text is not a string", f"{found[0]!r} holds ids. To store them, pass text_field={IDS!r}")
    elif (
        found and IDS not in features and not any(features[n].HasField("strings") for n in wanted.text if n in features)
    ):
        joined = f"{{{IDS!r}: inputs + {found[0]}}}, with a 'loss_mask' if only the second are to be learned"
        return Fault(
            "unknown schema", f"'inputs' and {found[0]!r} are two halves of a document. {_DECODE_THEM} of {joined}"
        )
    record: dict[str, Any] = {}
    for name, feature in features.items():
        if feature.HasField("ints") or feature.HasField("floats"):
            values = (feature.ints.value or feature.floats.value)[:]
        else:
            try:
                values = [value.decode() for value in feature.strings.value]
            except UnicodeDecodeError as error:
                if name in (*wanted.text, *wanted.others, *wanted.instead):
                    return Fault("invalid UTF-8", f"{name}: {error.reason}. Write the record again")
                continue  # such as an image
        is_list = len(values) > 1 or (feature.HasField("ints") and name.endswith(_ALWAYS_LISTS))
        record[name] = values if is_list else next(iter(values), None)
    return record


def array_records(infile: OpenInput, wanted: Wanted, given_format: str | None) -> Records:
    """All the records of a file are of one kind, which `given_format` may name as text or JSON.

    The library opens only paths, so a file that is not on this disk, or is in an archive, is copied there first.
    """
    kind = {"text": "text", "json": "json", "jsonl": "json"}.get(given_format or "")
    library = require("array_record.python.array_record_module", "ArrayRecord input", "array-record")
    in_place = os.path.isabs(infile.name) and not infile.compressed and infile.bytes.seekable()
    with contextlib.nullcontext(infile) if in_place else on_disk(infile, tempfile.NamedTemporaryFile) as file:
        try:
            reopen = functools.partial(library.ArrayRecordReader, file.name, "max_parallelism:0")
            kind = kind or _kind_of(reopen())
            with contextlib.closing(reopen()) as reader:
                for number in range(n := reader.num_records()):
                    data = reader.read()
                    yield (
                        infile.line,
                        _example(data, wanted) if kind == "example" else _text_or_json(infile, data, kind),
                    )
                    infile.line += 1
                    if in_place and (number % 1024 == 0 or number == n - 1):
                        infile.bytes.seek(infile.size * (number + 1) // n)  # shows progress
                        infile.bytes.peek(1)  # raises if the file has changed
        except (RuntimeError, IndexError) as error:
            problem = f"{error!s:.300}".strip() or "its index cannot be read, as when its end is missing"
            raise Fault("damaged file", f"{problem}. Copy the file again") from error
