"""A token sampler from outside the package. It declares nothing, and joins pieces that lie far apart."""

import numpy as np

from fastloader.samplers.fields import token_fields
from fastloader.samplers.rows.piece_sampler import PieceSampler


class Spliced(PieceSampler):
    """Row `i` of an epoch has stretch `i` from the start of the corpus, stretch `i` from its end, and padding."""

    def __init__(self, corpus, seq_len):
        super().__init__(corpus, seq_len, seed=0, pad_id=0)
        self.fields = token_fields(seq_len, segments=True, masked=True)
        self.rows_per_epoch = (corpus.n_tokens - 1) // seq_len

    def _locate(self, row_numbers):
        half, index = self.seq_len // 2, row_numbers % self.rows_per_epoch
        starts = np.stack([index * half, self.corpus.n_tokens - 1 - (index + 1) * half], 1)
        lengths = np.stack([1 + index % half, half + 0 * index], 1)
        return np.arange(len(index))[:, None], starts, lengths
