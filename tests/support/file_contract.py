"""What every implementation of `fastloader.io.file.File` must do."""

import pickle

import numpy as np

CONTENT = np.random.default_rng(0).bytes(3000)


def check_file(original):
    """`original` holds `CONTENT`."""
    for file in original, pickle.loads(pickle.dumps(original)):
        assert file.size == 3000 and not file.is_pipe and file.read() == file.map().tobytes() == CONTENT
        for offset, size in (0, 0), (5, 7), (1000, 100), (2990, 100), (3000, 1), (4000, 1):
            assert file.read(offset, size) == CONTENT[offset : offset + size]
        assert file.read_each([(2000, 3), (1, 2)]) == CONTENT[2000:2003] + CONTENT[1:3]
        file.read_into(out := np.empty((2, 5), np.int32), 9)
        assert out.tobytes() == CONTENT[9:49]
        offsets, sizes = np.array([2500, 10]), np.array([4, 6])
        file.prefetch(offsets, sizes)
        gathered = file.gather([original, file], np.array([1, 0]), offsets, sizes)
        assert gathered.tobytes() == CONTENT[2500:2504] + CONTENT[10:16]
        with file.stream() as stream:
            assert stream.read(4) == CONTENT[:4] and stream.seek(2000) == 2000 and stream.read() == CONTENT[2000:]
