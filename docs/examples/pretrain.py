"""Pre-trains on a mesh, with a mixture, a ramp, gradient accumulation, Orbax and exact validation.

    python pretrain.py WEB CODE CHECKPOINTS STOP_STEP

WEB and CODE were prepared with `--tokenizer bytes`. Run it again with a later STOP_STEP, on any number of
devices, and it carries on. For several hosts, call `jax.distributed.initialize()` first.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tiny_transformer import SEQ_LEN, descend, init, summed_loss

import fastloader as fl

web, code, checkpoints, stop_step = sys.argv[1:]
RAMP, MICRO_BATCH = {0: 16, 10: 32}, 16

mesh = Mesh(np.array(jax.devices()), ("data",))
by_rows, replicated = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())

sources = {name: fl.Packed(fl.open_corpus(f"{path}/train"), SEQ_LEN) for name, path in [("web", web), ("code", code)]}
weights = {0: {"web": 0.8, "code": 0.2}, fl.first_row(30, RAMP): {"web": 0.5, "code": 0.5}}
train = fl.Loader(fl.Mix(sources, weights), RAMP, sharding=by_rows, stop_step=int(stop_step))
val = fl.Loader(fl.Packed(fl.open_corpus(f"{web}/val"), SEQ_LEN), 32, sharding=by_rows, epochs=1)


@jax.jit
def train_step(params, batch):
    def accumulate(totals, micro_batch):
        return jax.tree.map(jnp.add, totals, jax.value_and_grad(summed_loss)(params, micro_batch)), None

    # Strided, so that every micro-batch has rows on every device and none has to move.
    micro_batches = jax.tree.map(lambda x: x.reshape(MICRO_BATCH, -1, *x.shape[1:]).swapaxes(0, 1), batch)
    (loss, gradients), _ = jax.lax.scan(accumulate, (0.0, jax.tree.map(jnp.zeros_like, params)), micro_batches)
    n_targets = batch["loss_mask"].sum()
    return descend(params, gradients, n_targets), loss / n_targets


@jax.jit
def evaluate(params, batch):
    return summed_loss(params, batch), batch["loss_mask"].sum()


params = jax.device_put(init(), replicated)
with iter(train) as batches, ocp.CheckpointManager(Path(checkpoints).absolute()) as manager:
    if manager.latest_step() is not None:
        wanted = ocp.args.Composite(params=ocp.args.StandardRestore(params), loader=ocp.args.JsonRestore())
        saved = manager.restore(manager.latest_step(), args=wanted)
        params = saved.params
        batches.set_state(saved.loader)
    for batch in batches:
        params, loss = train_step(params, batch)
        print(f"step {batches.step} loss {loss:.4f}")
    state = ocp.args.JsonSave(batches.get_state())
    manager.save(batches.step, args=ocp.args.Composite(params=ocp.args.StandardSave(params), loader=state))

total, n_targets = np.sum([jax.device_get(evaluate(params, batch)) for batch in val], axis=0)
print(f"validation: {total / n_targets:.4f} over {n_targets:.0f} targets")
