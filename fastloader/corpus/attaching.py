"""Makes checked columns from what a user attaches, and from what `prepare` kept."""

import contextlib
import copy
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.corpus.annotations import open_annotations
from fastloader.corpus.columns import PER, ArrayColumn, Column, FileColumn, Kind, Run
from fastloader.corpus.contents import Contents
from fastloader.corpus.formats.npy import MAGIC, parse_header
from fastloader.corpus.records import OWN_COLUMNS
from fastloader.corpus.views import Attached
from fastloader.errors import BadTypeError, BadValueError, check_choice
from fastloader.io.paths import AnyPath, file_at, parse_path
from fastloader.io.remote.client import check_options
from fastloader.io.remote.urls import Bucket


def _checked_dtype(what: str, dtype: np.dtype[Any]) -> np.dtype[Any]:
    if (dtype.kind in "biufc" and dtype.char not in "gG") or dtype.type.__module__ == "ml_dtypes":
        return dtype.newbyteorder("=") if dtype.kind in "iufc" else dtype
    held, remedy = {
        "O": ("nulls, text or lists of several lengths", "Replace the nulls, pad the lists, and attach the numbers."),
        "V": ("raw bytes", "NumPy saves float8 and int4 that way. Attach a view of its memory map in that dtype."),
    }.get(dtype.kind, (str(dtype), "Convert it with astype, as to float32 or int32."))
    if dtype.kind in "SUT":
        held = "text"
        remedy = (
            "Convert numbers with astype, or number a label's classes with np.unique(labels, return_inverse=True)[1], "
            "and attach those under a new name. First select the documents whose label is not None."
        )
    raise BadTypeError(f"{what} holds {held}, but a column holds numbers of one shape. {remedy}")


def as_array(what: str, given: Any) -> NDArray[Any]:
    """Takes an array of any library, or lists. It copies only if it must."""
    try:
        if (torch := sys.modules.get("torch")) and torch.is_tensor(given):
            import ml_dtypes

            tensor = given.detach().cpu().contiguous()
            dtype = getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None)  # one that NumPy lacks
            return np.asarray(tensor.view(torch.uint8)).view(dtype) if dtype else np.asarray(tensor)
        values = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise BadValueError(
            f"{what} is not one array ({error}). Give a NumPy array; join those of single documents with "
            "np.concatenate."
        ) from None
    with contextlib.suppress(ValueError):
        return np.array(values.tolist()) if values.dtype.hasobject else values
    return values


def checked_value(what: str, value: Any, dtype: np.dtype[Any], shape: tuple[int, ...] = ()) -> NDArray[Any]:
    """Returns a fill or default as one entry. A float may be rounded, but no other value may change."""
    with contextlib.suppress(ValueError, TypeError, OverflowError), np.errstate(all="ignore"):
        given = np.asarray(value)
        entry = np.array(np.broadcast_to(given, shape), _checked_dtype(what, given.dtype)).astype(dtype)
        if np.all(np.isfinite(entry) == np.isfinite(given) if np.dtype(dtype).kind not in "biu" else entry == given):
            return np.array(entry, order="C")
    raise BadValueError(
        f"{what} is {value!r:.80}, which does not fit the column's {dtype}{list(shape) or ''}. Choose one number that "
        "does, or give the column another dtype."
    )


def _kind(what: str, contents: Contents, per: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Kind:
    by_document = per == "document"
    n = contents.require_documents("per='document'").count if by_document else contents.n_tokens
    if 0 in shape[1:]:
        raise BadValueError(f"{what} has shape {shape}, so its entries are empty. Give each at least one number.")
    if shape[:1] != (n,):
        hint = "A column follows the corpus that it is attached to, so attach it before you select or split."
        if shape[:1] == (contents.n_tokens,) and by_document:
            hint = "For an entry for each token, pass per='input' or per='target'."
        elif by_document and shape[:1] == (n / 2,) and contents.preference_numbers is not None:
            hint = "A preference pair is two documents. For one value a pair, pass np.repeat(values, 2, axis=0)."
        elif shape[:1] == (n - 1,) and not by_document:
            hint = "The first and the last token have entries too."
        raise BadValueError(
            f"{what} has shape {shape}, but {contents.name} has {n:,} {'documents' if by_document else 'tokens'}, and "
            f"per={per!r} needs an entry for each. {hint}"
        )
    return Kind(per, _checked_dtype(what, dtype), shape[1:])


def _from_array(what: str, contents: Contents, per: str, given: Any) -> Column:
    if np.ma.is_masked(given):
        raise BadValueError(f"{what} is a masked array. Pass its filled(value).")
    values = as_array(what, given)
    kind = _kind(what, contents, per, values.dtype, values.shape)
    return ArrayColumn(what, kind, np.ascontiguousarray(values, kind.dtype))


def _from_file(contents: Contents, per: str, path: AnyPath) -> Column:
    if (file := file_at(path)).read(0, len(MAGIC)) != MAGIC:
        raise BadValueError(f"{path} is not a .npy file. Write the column with np.save, or pass an array or np.memmap.")
    if b"'<f1'" in file.read(0, 64):  # how NumPy saves float8_e5m2, which it then cannot load
        _checked_dtype(str(path), np.dtype("V1"))
    shape, fortran, dtype, start = parse_header(file)
    if dtype == np.dtype("V2"):  # how NumPy saves bfloat16
        import ml_dtypes

        dtype = np.dtype(ml_dtypes.bfloat16)
    kind = _kind(str(path), contents, per, dtype, shape)
    if kind.dtype != dtype or (fortran and len(shape) > 1):
        raise BadValueError(f"{path} is big-endian or in Fortran order. Attach np.load(path), or save it in C order.")
    if file.size != (size := start + shape[0] * kind.width):
        raise BadValueError(f"{path} has {file.size} bytes, but its header promises {size}. Copy or write it again.")
    return FileColumn(str(path), kind, [Run(file, start, shape[0])])


def names_of_columns(contents: Contents) -> list[str]:
    return [*(contents.records.columns or ()), *contents.columns]


def attach(contents: Contents, given: Any, per: str | None, fill: Any, storage_options: Any) -> Contents:
    options, found = check_options(storage_options), {}
    buckets: dict[str, Bucket] = {}
    if isinstance(given, str | os.PathLike) and not os.fspath(given).endswith(".npy"):
        found = open_annotations(parse_path(given, "columns", options, buckets), contents)
        if other := next((column for column in found.values() if per not in (None, column.kind.per)), None):
            raise BadValueError(f"{given} was stored with per={other.kind.per!r}, not {per!r}. Leave out per.")
    elif not isinstance(given, Mapping) or not given:
        raise BadTypeError(
            f"attach takes {{name: array or .npy file}}, or a folder that annotate wrote, but got {given!r:.80}."
        )
    else:
        per = check_choice("per", per, PER)
        for name, values in given.items():
            if isinstance(values, str | os.PathLike):
                found[name] = _from_file(contents, per, parse_path(values, f"Column {name!r}", options, buckets))
            else:
                found[name] = _from_array(f"Column {name!r}", contents, per, values)
    for name, column in found.items():
        if not isinstance(name, str) or not name or name.startswith("_"):
            raise BadValueError(f"A column's name must be a string that does not start with '_', but is {name!r}.")
        if name in names_of_columns(contents):
            raise BadValueError(
                f"{contents.name} already has a column {name!r}. Choose another name, or attach it to the corpus "
                "as it was before."
            )
        if fill is not None:
            found[name] = column = copy.copy(column)
            column.kind = column.kind._replace(fill=checked_value("fill", fill, column.kind.dtype).item() or 0)
    faults = {name: fault for name, fault in contents.column_faults.items() if name not in found}
    return Attached(contents, {**contents.columns, **found}, faults)


def _kept(contents: Contents, name: str, default: Any) -> Column:
    """Loads a kept column. `default` stands in for its nulls."""
    what = f"Column {name!r} of {contents.name}"
    values = contents.records.take(name, np.arange(contents.require_documents("Columns").count))
    null = np.array([v is None for v in values]) if values.dtype.hasobject else values != values
    if null.any() and default is None and not isinstance(values[null.argmin()], str):  # no default would mend text
        raise BadValueError(
            f"{what} is null in {null.sum():,} documents, such as {null.argmax()}. Pass defaults={{{name!r}: value}} "
            "for those, or select the others."
        )
    if values.dtype.hasobject:  # text, lists, or bools with nulls
        with contextlib.suppress(ValueError):
            known = np.array(values[~null].tolist())
            values = np.zeros((len(null), *known.shape[1:]), known.dtype)
            values[~null] = known
    elif null.any() and all("integer" in own[name] or own[name] == "null" for own in contents.records.stored_types()):
        values = np.where(null, 0, values).astype(np.int64)  # they were floats only for the NaN
    kind = _kind(what, contents, "document", values.dtype, values.shape)
    if null.any():
        values = values.copy()
        values[null] = checked_value(f"defaults[{name!r}]", default, kind.dtype, kind.shape)
    return ArrayColumn(what, kind, np.ascontiguousarray(values))


def find_column(contents: Contents, name: str, default: Any = None) -> Column | None:
    """An attached or kept column, or None if no part of the corpus has one of that name."""
    if name in contents.columns:
        return contents.columns[name]
    if fault := contents.column_faults.get(name):
        raise BadValueError(fault)
    if name in contents.records.partial:
        raise BadValueError(
            f"Only some parts of {contents.name} keep the column {name!r}. Keep it in all, or give each part a sampler "
            "and Mix those, with defaults= for Columns."
        )
    is_kept = contents.records.columns is not None and name in (*contents.records.columns, *OWN_COLUMNS)
    return _kept(contents, name, default) if is_kept else None
