"""Rules for `fixed`: which settings of the built-in samplers may still be assigned, and until when."""

from typing import Any

import numpy as np

from fastloader.errors import INT32_MAX, INT32_MIN, check_int
from fastloader.fixed import REFUSED, Rule, any_flag, any_seed, fixed, until_held
from fastloader.samplers.traits import is_built_in


def same_shapes(sampler: Any, fields: Any) -> Any:
    """The rule for `fields`. Kernels trust their shapes and dtypes, and only a user's `fill` can write a new field."""
    if not isinstance(fields, dict) or any(
        fields[name] != sampler.fields[name] for name in fields.keys() & sampler.fields
    ):
        return REFUSED
    dropped = sampler.fields.keys() - fields.keys()
    if "loss_mask" in dropped and fields.keys() & {"segment_ids", "positions", "cu_seqlens", "reset"}:
        return REFUSED  # the kernel that writes these runs only for rows with a mask
    return REFUSED if is_built_in(sampler) and fields.keys() - sampler.fields else fields


def _until_used(rule: Rule) -> Rule:
    """A token sampler passes its settings to its kernel when the first row is built, and to a block order earlier."""
    return lambda sampler, value: (
        REFUSED if "locator" in vars(sampler) or vars(sampler).get("blocks") else rule(sampler, value)
    )


def _within_documents(sampler: Any, value: Any) -> Any:
    fits = not value or np.any(sampler.corpus.document_lengths > sampler.seq_len)
    return any_flag(sampler, value) if fits else REFUSED


def _fewer_rows(sampler: Any, value: Any) -> Any:
    n_rows = check_int("rows_per_epoch", value)
    return n_rows if n_rows <= sampler.rows_per_epoch else REFUSED


_flag = _until_used(any_flag)
_TOKEN_RULES: dict[str, Rule] = {
    "fields": same_shapes,
    "seed": _until_used(any_seed),
    "pad_id": _until_used(lambda sampler, value: check_int("pad_id", value, INT32_MIN, INT32_MAX)),
}

fixed_windows = fixed(**_TOKEN_RULES, shuffle=_flag, rows_per_epoch=until_held(_until_used(_fewer_rows)))
fixed_random_windows = fixed(
    **_TOKEN_RULES,
    within_documents=_until_used(_within_documents),
    rows_per_epoch=until_held(_until_used(lambda sampler, value: check_int("rows_per_epoch", value))),
)
fixed_packed = fixed("rows_per_epoch", **_TOKEN_RULES)
fixed_examples = fixed("rows_per_epoch", "stats", **_TOKEN_RULES)
fixed_streams = fixed("rows_per_epoch", **_TOKEN_RULES, shuffle=_flag, reset_at_documents=_flag)
