"""Supervised tuning of a tiny Llama with Hugging Face's Trainer. Run it again to resume.

Records must fit its rows of 64 bytes.

fastloader prepare RECORDS... --tokenizer bytes --mask-prompt --out data
python tune_huggingface.py data checkpoints 100
"""

import sys
from pathlib import Path

import transformers

import fastloader as fl

VOCABULARY, SEQ_LEN, BATCH_SIZE = 257, 64, 4  # for tokenizer="bytes"


def make_model():
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    # With a cache, Llama ignores the boundaries in position_ids, and attends across documents.
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))


class PackedTrainer(transformers.Trainer):
    """Takes a sampler as `train_dataset`, and starts its loader at `first_step`."""

    first_step = 0

    def get_train_dataloader(self):
        args = self.args
        return fl.Loader(
            self.train_dataset,
            args.train_batch_size * args.world_size,
            start_step=self.first_step * args.gradient_accumulation_steps,
            output="torch",
            rank=args.process_index,
            world_size=args.world_size,
        )

    def compute_loss(self, model, inputs, *args, **options):
        # FlashAttention reads the boundaries in position_ids only in a batch of one row, so join the rows for it.
        # The other two read them in any batch, and one long row would cost them more.
        if self.model.config._attn_implementation not in ("eager", "sdpa"):
            inputs = {name: array.reshape(1, -1) for name, array in inputs.items()}
        return super().compute_loss(model, inputs, *args, **options)


class PrintLoss(transformers.TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            print(f"step {state.global_step} loss {logs['loss']:.6f}", flush=True)


def main(data, checkpoints, n_steps):
    rows = fl.Layout(fl.Packed(fl.open_corpus(f"{data}/train"), SEQ_LEN, shift=False), "huggingface")
    args = transformers.TrainingArguments(
        checkpoints,
        max_steps=n_steps,
        per_device_train_batch_size=BATCH_SIZE,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_steps=10,
        ignore_data_skip=True,  # the loader starts at the right step
        disable_tqdm=True,
        report_to="none",
    )
    trainer = PackedTrainer(make_model(), args, train_dataset=rows, callbacks=[PrintLoss()])
    trainer.remove_callback(transformers.PrinterCallback)
    saved = [int(path.parent.name.split("-")[1]) for path in Path(checkpoints).glob("checkpoint-*/trainer_state.json")]
    trainer.first_step = max(saved, default=0)
    trainer.train(resume_from_checkpoint=f"{checkpoints}/checkpoint-{trainer.first_step}" if saved else None)
    return trainer.model


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
