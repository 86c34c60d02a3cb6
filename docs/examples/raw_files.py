"""Trains straight from raw files, stops, and resumes exactly.

python raw_files.py TEXT...
"""

import itertools
import json
import sys

from tiny_transformer import SEQ_LEN, init, train_step

import fastloader as fl


def open_batches():
    documents = fl.TokenizedDocuments(sys.argv[1:], tokenizer="bytes")
    return iter(fl.to_device(fl.pack_stream(documents, SEQ_LEN, batch_size=16)))


params, saved, step = init(), None, 0
for _ in range(2):
    with open_batches() as batches:
        if saved:
            batches.set_state(json.loads(saved))
        for batch in itertools.islice(batches, 50):
            params, loss = train_step(params, batch)
            if step % 20 == 0:
                print(f"step {step} loss {loss:.4f}")
            step += 1
        saved = json.dumps(batches.get_state())
