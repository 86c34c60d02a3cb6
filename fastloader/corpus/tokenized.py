"""Reads ids and masks from records that are already tokenized, in the fields that Hugging Face's trainers use."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Mask, as_int32, mask_array, token_array
from fastloader.errors import BadValueError

IDS, LABELS, ATTENTION = "input_ids", "labels", "attention_mask"
MASKS = ("loss_mask", "completion_mask", "assistant_masks")  # in these, 1 marks a token to learn
FIELDS = (IDS, LABELS, ATTENTION, *MASKS)
PACKED = "seq_lengths"  # when TRL packs several documents into a record, this field has their lengths
PACKED_WARNING = (
    f"Records have {PACKED}, so each holds several packed documents. Each record is read as one, whose documents will "
    "attend to each other. Use the records from before packing, or remove that column if this is meant."
)
IGNORED_LABEL = -100


def real_and_learned(record: Mapping[str, Any], ids: NDArray[Any]) -> tuple[Mask | None, Mask | None]:
    """Returns two masks over `ids`: the tokens that are not padding, and the tokens that every loss mask selects.

    Either is None if the record has no field for it. A field that is None counts as missing, as in Parquet.
    """
    masks = [mask_array(name, record[name], len(ids)) for name in MASKS if record.get(name) is not None]
    real = None if record.get(ATTENTION) is None else mask_array(ATTENTION, record[ATTENTION], len(ids))
    if record.get(LABELS) is not None:
        if len(labels := token_array(LABELS, record[LABELS])) != len(ids):
            raise BadValueError(f"{LABELS} has {len(labels)} entries for {len(ids)} {IDS}. Give one for each.")
        masks.append(labels != IGNORED_LABEL)
        if np.any(masks[-1] & (labels != ids), where=True if real is None else real):
            raise BadValueError(
                f"{LABELS} differs from {IDS} where it is not {IGNORED_LABEL}, as if it were shifted. Align the two."
            )
    return real, np.logical_and.reduce(masks) if masks else None


def has_inner_padding(real: Mask) -> bool:
    indices = np.flatnonzero(real)
    return bool(len(indices) and indices[-1] - indices[0] >= len(indices))


def tokens_and_mask(record: Mapping[str, Any]) -> tuple[NDArray[np.int32], Mask | None]:
    """Returns a record's ids without padding, and its loss mask, or None if it has no mask."""
    ids = as_int32(IDS, token_array(IDS, record[IDS]))
    real, learned = real_and_learned(record, ids)
    if real is None:
        return ids, learned
    if has_inner_padding(real):
        raise BadValueError(f"{ATTENTION} is 0 between real tokens. Padding may only be at either end.")
    return ids[real], None if learned is None else learned[real]
