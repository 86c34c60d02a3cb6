"""The base of our Grain datasets."""

from typing import TYPE_CHECKING, Any

import grain


class Dataset(grain.IterDataset):
    """Tells a user who asks the dataset for its iterator's members where to find them."""

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in ("get_state", "set_state", "state_dict", "load_state_dict", "close"):
                raise AttributeError(
                    f"{name} belongs to an iterator, not to what it iterates over. Call batches = iter(...) first, and "
                    f"then batches.{name}."
                )
            return object.__getattribute__(self, name)  # raises the usual error
