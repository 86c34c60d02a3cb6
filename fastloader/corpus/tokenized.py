"""Records that are already tokenized, in the fields that Hugging Face's trainers use."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.corpus.arrays import Mask, as_int32, mask_array, token_array
from fastloader.errors import BadValueError

IDS, LABELS, ATTENTION = "input_ids", "labels", "attention_mask"
MASKS = ("loss_mask", "completion_mask", "assistant_masks")  # 1 to learn
FIELDS = (IDS, LABELS, ATTENTION, *MASKS)
IGNORED_LABEL = -100


def tokens_and_mask(record: Mapping[str, Any]) -> tuple[NDArray[np.int32], Mask | None]:
    """A record's ids without their padding, and which to learn: those that all of its masks agree on.

    The mask is None if the record has none. A field that is None counts as missing, as in Parquet.
    """
    ids = as_int32(IDS, token_array(IDS, record[IDS]))
    masks = [mask_array(name, record[name], len(ids)) for name in MASKS if record.get(name) is not None]
    real = slice(None)
    if record.get(ATTENTION) is not None:
        places = np.flatnonzero(mask_array(ATTENTION, record[ATTENTION], len(ids)))
        real = slice(places[0], places[-1] + 1) if len(places) else slice(0)
        if len(ids[real]) != len(places):
            raise BadValueError(f"{ATTENTION} is 0 between real tokens. Padding may only be at either end.")
    if record.get(LABELS) is not None:
        if len(labels := token_array(LABELS, record[LABELS])) != len(ids):
            raise BadValueError(f"{LABELS} has {len(labels)} entries for {len(ids)} {IDS}. Give one for each.")
        masks.append(labels != IGNORED_LABEL)
        if (masks[-1] & (labels != ids))[real].any():
            raise BadValueError(
                f"{LABELS} differs from {IDS} where it is not {IGNORED_LABEL}, as if it were shifted. Align the two."
            )
    return ids[real], np.logical_and.reduce(masks)[real] if masks else None
