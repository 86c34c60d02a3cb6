"""Supervised tuning of a tiny Llama with Tunix's own trainer. Run it again to resume.

fastloader prepare RECORDS... --tokenizer bytes --mask-prompt --out data
python tune_tunix.py data checkpoints 100
"""

import sys
from pathlib import Path

import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from flax import nnx
from tunix.models.llama3.model import Llama3, ModelConfig
from tunix.sft.hooks import TrainingHooks
from tunix.sft.peft_trainer import PeftTrainer, TrainingConfig

import fastloader as fl

VOCABULARY, SEQ_LEN, BATCH_SIZE = 257, 64, 8  # for tokenizer="bytes"


def make_model():
    sizes = {"embed_dim": 32, "hidden_dim": 64, "num_heads": 2, "num_kv_heads": 2, "head_dim": 16}
    config = ModelConfig(num_layers=1, vocab_size=VOCABULARY, rope_theta=10_000, norm_eps=1e-5, **sizes)
    return nnx.jit(lambda: Llama3(config, rngs=nnx.Rngs(0)))()


def with_attention_mask(batch):
    """Tunix calls this inside its jitted step, so the [B, L, L] mask is built on the device."""
    ids = batch["segment_ids"]
    mask = jnp.tril(ids[:, :, None] == ids[:, None, :])
    return {name: batch[name] for name in ("input_tokens", "input_mask", "positions")} | {"attention_mask": mask}


class PrintLoss(TrainingHooks):
    def on_train_step_end(self, trainer, step, loss, *_):
        print(f"step {step} loss {loss:.6f}", flush=True)

    def _ignore(self, *_):
        pass

    on_train_start = on_train_end = on_train_step_start = on_eval_step_start = on_eval_step_end = _ignore


def main(data, checkpoints, n_steps):
    rows = fl.Layout(fl.Packed(fl.open_corpus(f"{data}/train"), SEQ_LEN, shift=False), "tunix")
    config = TrainingConfig(
        eval_every_n_steps=n_steps,
        checkpoint_root_directory=str(Path(checkpoints).absolute()),
        checkpointing_options=ocp.CheckpointManagerOptions(save_interval_steps=10, enable_async_checkpointing=False),
    )
    trainer = PeftTrainer(make_model(), optax.adam(1e-2), config).with_gen_model_input_fn(with_attention_mask)
    trainer.with_training_hooks(PrintLoss())
    # No start_step: on resuming, Tunix itself skips the batches that it has trained on.
    trainer.train(fl.Loader(rows, BATCH_SIZE, stop_step=n_steps, output="numpy"))
    return trainer.model


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
