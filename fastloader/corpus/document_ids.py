"""Checks the documents that a user names, as ids, a range or a bool for each."""

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.corpus.contents import Contents
from fastloader.errors import BadTypeError, BadValueError, OutOfRangeError


def _as_ids(whole: Contents, given: Any, n_documents: int, caller: str) -> NDArray[Any]:
    if np.ma.is_masked(given):
        raise BadValueError(f"{caller} got a masked array. Fill it, or leave out the masked entries.")
    try:
        array = np.asarray(given)
    except ValueError:
        array = np.array(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        found = f"{array.dtype}{list(array.shape)}" if array.ndim else f"{given!r:.60}"
        raise BadTypeError(
            f"{caller} takes a flat sequence of integer ids, a range, or a bool for each document, but got {found}. "
            "Sort a set, drop missing values, and use np.flatnonzero in place of np.where."
        )
    if array.dtype == bool:
        if len(array) != n_documents:
            raise BadValueError(
                f"{caller} got {len(array)} bools, but {whole.name} has {n_documents} documents. Give one for each."
            )
        return np.flatnonzero(array)
    if len(array) == n_documents > 8 and array.max() <= 1:
        logging.getLogger("fastloader").warning(
            "%s got a 0 or 1 for each document of %s, and takes them as ids. If they are flags, pass them as bools.",
            caller,
            whole.name,
        )
    return array


def checked_ids(whole: Contents, given: Any, n_documents: int, caller: str) -> range | NDArray[Any]:
    """Checks documents given in any form that `select` takes, and returns their ids. There may be none."""
    ids = given if isinstance(given, range) else _as_ids(whole, given, n_documents, caller)
    for number in () if len(ids[:1]) == 0 else (ids[0], ids[-1]) if isinstance(ids, range) else (ids.min(), ids.max()):
        if not 0 <= number < n_documents:
            raise OutOfRangeError(
                f"{whole.name} has {n_documents} documents, so there is no document {number} for {caller}. "
                f"Give ids from 0 to {n_documents - 1}."
            )
    return np.arange(ids.start, ids.stop, ids.step) if isinstance(ids, range) and ids.step != 1 else ids
