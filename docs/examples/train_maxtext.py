"""Runs MaxText's training loop on prepared tokens. Run it again to resume.

fastloader prepare TEXTS... --out data
python train_maxtext.py data base.yml run_name=mine base_output_directory=... dataset_type=synthetic ...

The arguments after the first are MaxText's. With dataset_type=synthetic, it neither opens nor checkpoints data itself.
"""

import sys
import traceback

from absl import app
from maxtext.input_pipeline import input_pipeline_interface
from maxtext.trainers.pre_train import train
from maxtext.utils.sharding import get_input_data_sharding

import fastloader as fl


class Batches:
    """The iterator that MaxText expects. `reset` starts again from `first_step`."""

    def __init__(self, corpus, config, mesh, batch_size, **options):
        rows = fl.Layout(fl.Packed(corpus, config.max_target_length, seed=config.data_shuffle_seed), "maxtext")
        sharding = get_input_data_sharding(config, mesh)
        self.loader_at = lambda step: fl.Loader(rows, batch_size, sharding=sharding, start_step=step, **options)

    def reset(self, first_step=0):
        self.batches = iter(self.loader_at(first_step))

    def __iter__(self):
        return self

    def __next__(self):
        try:
            batch = next(self.batches)
        except StopIteration:
            raise
        except Exception as error:  # MaxText would take it for the end of the data, and report a finished run
            traceback.print_exc()
            raise SystemExit(1) from error
        batch.pop("valid", None)  # the rows that fill the last batch of an epoch have nothing to learn
        return batch


def use_fastloader(data):
    training, get_first_step = [], train.get_first_step

    def create_data_iterator(config, mesh):
        size, eval_size = config.global_batch_size_to_train_on, config.global_batch_size_to_eval_on
        if config.dataset_type != "synthetic" or config.enable_rampup_batch_size or config.enable_diloco:
            raise ValueError("Pass dataset_type=synthetic, and leave out enable_rampup_batch_size and enable_diloco.")
        if (size, eval_size) != (config.global_batch_size_to_load, config.global_batch_size_to_load_eval):
            raise ValueError("MaxText would drop rows. Use a whole per_device_batch_size, and no expansion factor.")
        training[:] = [Batches(fl.open_corpus(f"{data}/train"), config, mesh, size)]
        if config.eval_interval <= 0:
            return training[0], None
        return training[0], Batches(fl.open_corpus(f"{data}/val"), config, mesh, eval_size, epochs=1)

    def start_at_first_step(model, state):
        """MaxText knows its step only after it has made the iterators and restored a checkpoint."""
        training[0].reset(step := get_first_step(model, state))
        return step

    input_pipeline_interface.create_data_iterator = create_data_iterator
    train.get_first_step = start_at_first_step


if __name__ == "__main__":
    use_fastloader(sys.argv.pop(1))
    app.run(train.main)
