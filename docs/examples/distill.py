"""Distills a small model from the stored top-k of a larger one.

fastloader prepare TEXT... --tokenizer bytes --out data
python distill.py data teacher-outputs
"""

import sys

import jax
import jax.numpy as jnp
from tiny_transformer import SEQ_LEN, descend, init, log_probabilities, train_step

import fastloader as fl

TOP_K = 16


@jax.jit
def top_k(teacher, batch):
    scores, ids = jax.lax.top_k(log_probabilities(teacher, batch), TOP_K)
    return {"top_ids": ids.astype(jnp.uint16), "top_scores": scores.astype(jnp.bfloat16)}  # 64 bytes a token


def distillation_loss(student, batch):
    """The student's cross-entropy against the teacher's top-k, summed over the targets to learn."""
    wanted = jax.nn.softmax(batch["top_scores"].astype(jnp.float32))
    scores = jnp.take_along_axis(log_probabilities(student, batch), batch["top_ids"].astype(jnp.int32), -1)
    return -jnp.sum((wanted * scores).sum(-1), where=batch["loss_mask"])


@jax.jit
def distill_step(student, batch):
    loss, gradients = jax.value_and_grad(distillation_loss)(student, batch)
    n_targets = batch["loss_mask"].sum()
    return descend(student, gradients, n_targets), loss / n_targets


def main(data, out):
    corpus = fl.open_corpus(f"{data}/train")
    teacher = init(width=64)  # a real teacher would come from a checkpoint
    for batch in fl.Loader(fl.Packed(corpus, SEQ_LEN), batch_size=16, stop_step=100):
        teacher, _ = train_step(teacher, batch)

    # This runs the teacher once. Later runs find the folder finished, and may use any seed, mixture or batch size.
    fl.annotate(corpus, lambda batch: top_k(teacher, batch), out, name="width-64", seq_len=SEQ_LEN, batch_size=16)

    rows = fl.Columns(fl.Packed(corpus.attach(out), SEQ_LEN, seed=1), ["top_ids", "top_scores"])
    student = init(seed=1, width=16)
    for step, batch in enumerate(fl.Loader(rows, batch_size=16, stop_step=101)):
        student, loss = distill_step(student, batch)
        if step % 20 == 0:
            print(f"step {step} loss {loss:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
