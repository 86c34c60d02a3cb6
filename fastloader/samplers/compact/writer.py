"""Writes compact rows on the host, with the same readers that write plain ones. `row_format` describes them."""

import numpy as np

from fastloader.errors import BadValueError
from fastloader.samplers.base import Arrays, Ints, Route, Sampler, check_fill
from fastloader.samplers.compact.chunks import cut_into_chunks
from fastloader.samplers.compact.row_format import LABELS, MASKS, RowFormat, format_of, parts_needed, refusal
from fastloader.samplers.fields import Field
from fastloader.samplers.rows.assembler import Narrow
from fastloader.samplers.rows.piece_sampler import PieceSampler
from fastloader.samplers.traits import is_transparent
from fastloader.samplers.tree import routes
from fastloader.samplers.wrappers import Wrapper
from fastloader_kernels.compact import describe_compact, mark_filled

FIELD = "compact"


class CompactRows(Wrapper):
    """The rows of `sampler` as the field `FIELD`, and any columns. A row of zeros is a zero row, with `valid` false."""

    def __init__(self, sampler: Sampler, *, with_valid: bool, n_chunks: int) -> None:
        super().__init__(sampler)
        self._whole, self._inner = format_of(sampler, with_valid=with_valid)
        self.format = form = self._whole.in_chunks(n_chunks)
        self.fields = {name: field for name, field in sampler.fields.items() if name not in form.names}
        self.fields[FIELD] = Field((n_chunks * form.sides * form.width,), form.dtype, axes=("sequence",))

    def fill(self, row_numbers: Ints, out: Arrays) -> None:
        numbers, out = check_fill(self.fields, row_numbers, out)
        form, is_cut = self._whole, self.format.n_chunks > 1
        whole = np.empty((len(numbers), form.sides * form.width), form.dtype) if is_cut else out[FIELD]
        rows = whole.reshape(-1, form.width)  # to the kernels, each side of a preference pair is a row
        rows[:, form.targets_at + form.seq_len :] = 0
        narrow, raw = Narrow(rows, form.seq_len, form.targets_at), rows.view(np.uint8)
        at = {part: column.start * rows.itemsize for part, column in form.columns.items()}
        masks = {name: np.empty((len(rows), form.seq_len), bool) for name in MASKS if name in at}
        labels = {n: raw[:: form.sides, at[p] : at[p] + 4].view(np.int32)[:, 0] for n, p in LABELS.items() if p in at}

        for route in routes(self._inner, numbers, enter=is_transparent, filling=True):
            sampler = _checked(route, form)
            segments = sampler.piece_reader.fill(route.numbers, masks | labels, route.members, route.where, narrow)
            if "length" in at:
                describe_compact(segments, at.get("starts", -1), at["length"], at["pad_id"], raw)
            if "filled" in at:
                mark_filled(segments, sampler.__traits__().align, at["filled"], at["length"], raw)
            if "source" in labels and route.indices is not None:
                labels["source"][route.where] = route.indices
        if "valid" in labels:
            labels["valid"][:] = 1
        for name, mask in masks.items():
            bits = np.packbits(mask, 1, "little")
            raw[:, at[name] : at[name] + bits.shape[1]] = bits
        if is_cut:
            cut_into_chunks(whole, form, out[FIELD], self.format)
        for route in routes(self.sampler, numbers) if len(out) > 1 else ():
            for columns in route.columns:
                columns.write(route, out)


def _checked(route: Route, form: RowFormat) -> PieceSampler:
    """Returns the route's sampler if its rows fit the format. That of a later epoch of `PerEpoch` may not."""
    sampler = route.sampler
    if not isinstance(sampler, PieceSampler) or not is_transparent(sampler):
        raise refusal(sampler, route.source)
    if sampler.exclusions and not np.iinfo(form.dtype).min <= sampler.pad_id <= np.iinfo(form.dtype).max:
        fault = f"excludes documents with pad_id={sampler.pad_id}, which does not fit {form.dtype}"
    elif not parts_needed(sampler).issubset(form.parts):
        fault = f"gives another kind of sampler, {type(sampler).__name__}"
    else:
        return sampler
    raise BadValueError(
        f"compact=True laid out its rows for epoch 0, but make_sampler({route.numbers[0] // sampler.rows_per_epoch}) "
        f"{fault}. Make it like epoch 0 in that, or leave out compact."
    )
