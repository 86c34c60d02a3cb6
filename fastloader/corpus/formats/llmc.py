"""llm.c and modded-nanogpt: a header of 256 int32, and a separator before each document."""

import struct

import numpy as np

from fastloader.corpus.shard import Hints, Shard
from fastloader.errors import BadValueError
from fastloader.io.paths import AnyFile

_HEADER_BYTES = 1024
_EVALUATION = 20240522
# magic: version, dtype, and the separator of the vocabulary that it stands for (GPT-2, Llama 3)
_KINDS = {20240520: (1, np.uint16, 50256), 20240801: (7, np.uint32, 128000)}


def probe(file: AnyFile, hints: Hints) -> Shard | None:
    magic, version, n_tokens = struct.unpack("<3I", file.read(0, 12).ljust(12, b"\0"))
    if magic == _EVALUATION:
        raise BadValueError(f"{file.path} is an llm.c evaluation file, not a sequence of tokens. Leave it out.")
    if magic not in _KINDS:
        return None
    known, stored, separator = _KINDS[magic]
    if version != known:
        raise BadValueError(f"{file.path} has llm.c version {version}, but its magic needs {known}. Write it again.")
    return Shard("llm.c", file, np.dtype(stored), n_tokens, _HEADER_BYTES, bos_id=separator)
