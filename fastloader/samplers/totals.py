"""Counts the tokens that are learned in a sampler's epoch. Wrappers and exclusions are not taken into account."""

import logging
import math
from collections.abc import Mapping
from fractions import Fraction

import numpy as np

from fastloader.errors import BadValueError
from fastloader.samplers.base import Sampler
from fastloader.samplers.rows.piece_sampler import PieceSampler
from fastloader.samplers.tree import unwrapped

_SCAN_TOKENS = 1 << 20  # in the rows that are built at once
_SCANNED = "_fastloader_learned"  # the key in a sampler's dict


def known_total(sampler: Sampler) -> int | None:
    """Returns the count, or None if it needs a scan that has not been made, or the rows hold no tokens."""
    sampler = unwrapped(sampler)
    if isinstance(sampler, PieceSampler) and (total := sampler.learned_per_epoch()) is not None:
        return total
    if "loss_mask" not in sampler.fields and "targets" in sampler.fields and sampler.rows_per_epoch:
        return int(sampler.rows_per_epoch) * math.prod(sampler.fields["targets"].shape)
    total = vars(sampler).get(_SCANNED)
    return None if total is None else int(total)


def _scan_total(sampler: Sampler, n_rows: int) -> int:
    """Builds the first epoch, which stands for all, to count its learned tokens. The result is remembered."""
    if (known := vars(sampler).get(_SCANNED)) is not None:  # it is a source under two names
        return int(known)
    plain = sampler.with_exclusions(None) if isinstance(sampler, PieceSampler) else sampler
    step = max(1, _SCAN_TOKENS // max(1, math.prod(sampler.fields["loss_mask"].shape)))
    chunks = (np.arange(at, min(at + step, n_rows)) for at in range(0, n_rows, step))
    total = vars(sampler)[_SCANNED] = sum(int(np.count_nonzero(plain.rows(rows)["loss_mask"])) for rows in chunks)
    return total


def rows_per_token(sources: Mapping[str, Sampler], purpose: str = "by='tokens'") -> dict[str, Fraction]:
    """Returns each source's rows for each learned token. It scans the sources that need it, with one warning."""
    plain = {name: unwrapped(sampler) for name, sampler in sources.items()}
    totals = {name: known_total(sampler) for name, sampler in plain.items()}
    unknown = [name for name, total in totals.items() if total is None]
    for name in unknown:
        if not plain[name].rows_per_epoch:
            raise BadValueError(
                f"{purpose} needs the size of each source's epoch, and source {name!r} is a "
                f"{type(plain[name]).__name__}, which has none. Set its rows_per_epoch."
            )
        if "loss_mask" not in plain[name].fields:
            raise BadValueError(
                f"Source {name!r} has neither targets nor a loss_mask for {purpose} to count. Weigh it with by='rows'."
            )
    if unknown:
        logging.getLogger("fastloader").warning(
            "To weigh them by tokens, reading one whole epoch of the sources %s, in every process. To avoid that, pass "
            "by='rows', or use Packed with its default shuffle.",
            unknown,
        )
    found = {}
    for name, sampler in plain.items():
        n_rows = int(sampler.rows_per_epoch or 0)
        if not (total := _scan_total(sampler, n_rows) if totals[name] is None else totals[name]):
            raise BadValueError(
                f"Source {name!r} has no token to learn, so it can have no share of them. Check its mask."
            )
        found[name] = Fraction(n_rows, total)
    return found
