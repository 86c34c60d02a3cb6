"""Writes compact rows, with the readers that write plain ones. `compact_format` describes them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.errors import BadValueError
from fastloader.samplers.base import Arrays, Field, Ints, Sampler, check_fill
from fastloader.samplers.compact.chunks import cut_into_chunks
from fastloader.samplers.compact.row_format import MASKS, RowFormat, checked_for_compact, format_of, survey
from fastloader.samplers.mix.sampler import Mix
from fastloader.samplers.per_epoch import PerEpoch
from fastloader.samplers.rows.assembler import Narrow
from fastloader.samplers.rows.token_sampler import PieceReader, PieceSampler
from fastloader.samplers.wrappers import Wrapper
from fastloader_kernels.compact import describe_compact

FIELD = "compact"


class CompactRows(Wrapper):
    """The rows of `sampler` as the one field `FIELD`. A row of zeros stands for a zero row, with `valid` false."""

    def __init__(self, sampler: Sampler, *, with_valid: bool, n_chunks: int) -> None:
        super().__init__(sampler)
        self._whole, self._inner = format_of(sampler, with_valid=with_valid)
        self.format = form = self._whole.in_chunks(n_chunks)
        self.fields = {FIELD: Field((n_chunks * form.sides * form.width,), form.dtype)}

    @property
    def runs_user_code(self) -> bool:  # type: ignore[override]
        return self.sampler.runs_user_code

    def fill(self, row_numbers: Ints, out: Arrays) -> None:
        numbers, out = check_fill(self.fields, row_numbers, out)
        rows, form = out[FIELD], self._whole
        if self.format.n_chunks > 1:
            rows = np.empty((len(numbers), form.sides * form.width), form.dtype)
        writer = _Writer(form, rows)
        writer.write(self._inner, np.arange(len(numbers)), numbers, outermost=True)
        writer.finish()
        if self.format.n_chunks > 1:
            cut_into_chunks(rows, form, out[FIELD], self.format)


class _Writer:
    """Fills one array of compact rows. To the kernels, each side of a preference pair is a row."""

    def __init__(self, form: RowFormat, out: NDArray[Any]) -> None:
        self._form, rows = form, out.reshape(-1, form.width)
        self._narrow, self._bytes = Narrow(rows, form.seq_len, form.targets_at), rows.view(np.uint8)
        self._byte_at = {part: column.start * rows.itemsize for part, column in form.columns.items()}
        self._masks = {name: np.empty((len(rows), form.seq_len), bool) for name in MASKS if name in form.parts}
        self._numbers = np.empty(len(rows), np.int64)  # each row's number in its own sampler
        rows[:, form.targets_at + form.seq_len :] = 0

    def _number(self, part: str) -> NDArray[np.int32]:
        return self._bytes[:: self._form.sides, self._byte_at[part] : self._byte_at[part] + 4].view(np.int32)[:, 0]

    def write(self, sampler: Sampler, where: Ints, numbers: Ints, *, outermost: bool = False) -> None:
        """Writes rows `numbers` of `sampler` to the rows `where`."""
        if isinstance(sampler := checked_for_compact(sampler), PieceSampler):
            self._write_pieces(sampler.piece_reader, where, np.zeros_like(numbers), numbers)
            return
        for part in sampler.divide(numbers):
            if isinstance(part.filler, PieceReader):
                self._write_pieces(part.filler, where[part.where], part.members, part.numbers)
            else:
                if isinstance(sampler, PerEpoch):
                    self._check_epoch(part.filler, int(part.numbers[0]) // sampler.rows_per_epoch)
                self.write(part.filler, where[part.where], part.numbers)
            if outermost and isinstance(sampler, Mix) and "source" in self._byte_at:
                self._number("source")[part.where] = part.sources

    def _check_epoch(self, sampler: Sampler, epoch: int) -> None:
        parts: set[str] = set()
        pads, held = [own.pad_id for own in survey(sampler, parts) if own.exclusions], np.iinfo(self._form.dtype)
        if wide := [pad for pad in pads if not held.min <= pad <= held.max]:
            fault = f"excludes documents with pad_id={wide[0]}, which does not fit {held.dtype}"
        elif not parts.issubset(self._form.parts):
            fault = f"gives another kind of sampler, {type(sampler).__name__}"
        else:
            return
        raise BadValueError(
            f"compact=True laid out its rows for epoch 0, but make_sampler({epoch}) {fault}. Make it like epoch 0 in "
            "that, or leave out compact."
        )

    def _write_pieces(self, reader: PieceReader, where: Ints, members: Ints, numbers: Ints) -> None:
        form, pieces = self._form, reader.locator.locate(members, numbers)
        if form.sides == 2:
            where, numbers = np.add.outer(2 * where, [0, 1]).reshape(-1), numbers.repeat(2)
            pieces["row"] = where
        elif len(where) < len(self._numbers):
            pieces["row"] = where[pieces["row"]]
        self._numbers[where] = numbers
        reader.assemble(pieces, self._numbers, self._masks, self._narrow)
        if "length" in (at := self._byte_at):
            describe_compact(pieces, int(not form.shift), at.get("starts", -1), at["length"], at["pad_id"], self._bytes)

    def finish(self) -> None:
        for name, mask in self._masks.items():
            bits = np.packbits(mask, 1, "little")
            self._bytes[:, self._byte_at[name] : self._byte_at[name] + bits.shape[1]] = bits
        if "valid" in self._byte_at:
            self._number("valid")[:] = 1
