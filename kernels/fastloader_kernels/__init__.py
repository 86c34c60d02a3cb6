"""fastloader's compiled loops, for use in other tools. Needs only NumPy and Numba.

The functions here check their arguments. `cores` has the unchecked loops for `@njit` code, and `capi`
the entry points for C. Every other module is private.
"""

from fastloader_kernels._checked import (
    frame_boundaries,
    gather_windows,
    match_pattern,
    pack_column,
    pack_rows,
    permute,
    plan_packing,
    pool_matrix,
    unpermute,
)

__all__ = [
    "frame_boundaries",
    "gather_windows",
    "match_pattern",
    "pack_column",
    "pack_rows",
    "permute",
    "plan_packing",
    "pool_matrix",
    "unpermute",
]
