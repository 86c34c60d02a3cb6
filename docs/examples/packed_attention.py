"""Trains on packed documents through `jax.nn.dot_product_attention`.

fastloader prepare TEXT... --tokenizer bytes --out data
python packed_attention.py data
"""

import sys

from tiny_transformer import SEQ_LEN, init, train_step

import fastloader as fl

packed = fl.Packed(fl.open_corpus(f"{sys.argv[1]}/train"), SEQ_LEN)
print(f"{packed.rows_per_epoch} rows an epoch, {packed.stats.fill:.2%} full")

params = init()
for step, batch in enumerate(fl.Loader(packed, batch_size=16, stop_step=101)):
    params, loss = train_step(params, batch)
    if step % 20 == 0:
        print(f"step {step} loss {loss:.4f}")
