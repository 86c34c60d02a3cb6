"""Writes the samples in this folder with each format's own writer: `python write.py FOLDER`.

They were written by mosaicml-streaming 0.13.0, litdata 0.2.78 (0.2.76 for litdata-fields) and tfrecord 1.14.6.
"""

import sys
from pathlib import Path

import numpy as np

# 256 tokens or more take a second byte in the shape of an MDS array, which moves all later tokens.
DOCUMENTS = [[1000 + 300 * i + j for j in range(n)] + [0] for i, n in enumerate([3, 8, 0, 254, 255, 20, 5])]
MANY_AND_LONG = [[i] * n for i, n in enumerate([1, 2] * 150 + [65535, 65536, 3])]


def arrays(dtype):
    return [np.array(document, dtype) for document in DOCUMENTS]


def tuning_record(ids):
    """Two tokens of padding follow the document, and its first token is not learned."""
    padded = np.append(ids, [7, 7]).astype(np.int32)
    real = np.arange(len(padded)) < len(ids)
    labels = np.where(real, padded, -100).astype(np.int32)
    labels[0] = -100
    return {"input_ids": padded, "labels": labels, "attention_mask": real.astype(np.uint8)}


def write_mds(root):
    from streaming import MDSWriter
    from streaming.base.util import merge_index

    def write(name, columns, samples, size_limit=2000, **options):
        with MDSWriter(out=str(root / f"mds-{name}"), columns=columns, size_limit=size_limit, **options) as writer:
            for sample in samples:
                writer.write(sample)

    def tokens(name, encoding, values, **options):
        write(name, {"tokens": encoding}, [{"tokens": value} for value in values], **options)

    tokens("int32", "ndarray:int32", arrays("i4"))
    tokens("bytes", "bytes", [ids.tobytes() for ids in arrays("i8")])
    tokens("zstd", "ndarray:uint16", [np.array(d, "u2") for d in MANY_AND_LONG], compression="zstd", size_limit=None)
    tokens("fixed", "ndarray:uint16:4", np.arange(1000, 1012, dtype="u2").reshape(3, 4))
    tokens("codes", "ndarray:uint16", [np.ones((3, 8), "u2")])
    tokens("merged/0", "ndarray", arrays("u2")[:4])
    tokens("merged/1", "ndarray", arrays("u2")[4:])
    merge_index(str(root / "mds-merged"), keep_local=True)
    samples = [{"id": "d" * i, "input_ids": ids, "n": i, "url": "u" * 2 * i} for i, ids in enumerate(arrays("u2"))]
    write("columns", {"id": "str", "input_ids": "ndarray", "n": "uint8", "url": "str"}, samples)
    samples = list(map(tuning_record, DOCUMENTS[:3]))
    write("labels", dict.fromkeys(samples[0], "ndarray"), samples)
    samples = [{"input_ids": ids, "weights": np.ones(len(ids), "f2")} for ids in arrays("u2")[:3]]
    write("weights", dict.fromkeys(samples[0], "ndarray"), samples)
    samples = [{"chosen": ids, "rejected": ids[::-1].astype("i4"), **tuning_record(ids)} for ids in arrays("u2")[:3]]
    write("fields", dict.fromkeys(samples[0], "ndarray"), samples)
    write("text", {"text": "str"}, [{"text": "Some words."}])


def write_litdata(root):
    import torch
    from litdata.streaming import Cache, TokensLoader

    def write(name, items, **options):
        cache = Cache(str(root / f"litdata-{name}"), chunk_bytes=2200, **options)
        for i, item in enumerate(items):
            cache[i] = item
        cache.done()
        cache.merge()

    write("int64", map(torch.from_numpy, arrays("i8")), item_loader=TokensLoader())
    write("uint16", arrays("u2"), item_loader=TokensLoader())
    write("zstd", arrays("u2"), item_loader=TokensLoader(), compression="zstd", compression_level="chunk")
    write("framed", arrays("u2")[:3], compression="zstd", compression_level="batch")
    write("arrays", arrays("u2"))
    write("columns", [{"id": "d" * (i + 1), "input_ids": ids, "n": i} for i, ids in enumerate(arrays("u2"))])
    write("labels", map(tuning_record, DOCUMENTS[:3]))
    write("fields", [{"a": {"ids": ids}, "b": {"ids": ids[::-1].copy()}} for ids in arrays("u2")[:3]])
    write("lists", [{"input_ids": document} for document in DOCUMENTS[:3]])


def write_tfrecord(root):
    from tfrecord import TFRecordWriter

    writer = TFRecordWriter(str(root / "examples.tfrecord"))
    writer.write({"text": ("Caf\xe9 one".encode(), "byte"), "score": (0.5, "float"), "year": (1999, "int")})
    writer.write({"text": (b"Two", "byte"), "score": (1.5, "float"), "year": (-1, "int")})
    writer.write({"text": ([5, 300, 70000], "int")})
    writer.write({"ids": ([9], "int")})
    writer.write({"input_ids": ([5, 6, 7], "int"), "labels": ([-100, 6, 7], "int")})
    writer.write({"text": (b"caf\xe9", "byte")})
    writer.close()


if __name__ == "__main__":
    for write in write_mds, write_litdata, write_tfrecord:
        write(Path(sys.argv[1]))
