"""Builds ids as int64, which PyTorch's losses and embeddings need, straight into the loader's pooled memory."""

import dataclasses

import numpy as np

from fastloader.samplers.base import Arrays, Ints, Sampler, check_fill
from fastloader.samplers.fields import Role, allocate, role_of
from fastloader.samplers.rows.piece_sampler import PieceSampler
from fastloader.samplers.traits import is_transparent
from fastloader.samplers.wrappers import Wrapper


class WideRows(Wrapper):
    """The rows of `sampler`, with int64 in place of its int32 fields of ids, which `narrow` lists."""

    def __init__(self, sampler: Sampler) -> None:
        super().__init__(sampler)
        self.narrow = {
            name: field
            for name, field in self.fields.items()
            if field.dtype == np.int32 and Role.INDEX in role_of(name, self.fields, self.ignored_values)
        }
        self.fields |= {name: dataclasses.replace(field, dtype=np.int64) for name, field in self.narrow.items()}

    def fill(self, row_numbers: Ints, out: Arrays) -> None:
        rows, (numbers, out) = self.sampler, check_fill(self.fields, row_numbers, out)
        is_shifted = self.narrow.keys() == {"inputs", "targets"}  # no other kernel of tokens can write int64
        if is_shifted and isinstance(rows, PieceSampler) and is_transparent(rows) and rows.exclusions is None:
            rows.piece_reader.fill(numbers, out)
            return
        rows.fill(numbers, out | (ids := allocate(self.narrow, len(numbers))))
        for name, array in ids.items():
            out[name][:] = array
