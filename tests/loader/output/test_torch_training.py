"""What a PyTorch training loop needs besides batches: narrow dtypes, checkpoints and pinned memory."""

import contextlib
import io
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import fastloader as fl
from helpers import Numbers, assert_same, documents_of, refuses, take

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")


class Values(fl.Sampler):
    def __init__(self, dtype):
        self.fields, self.addresses = {"x": fl.Field((3,), dtype)}, []

    def fill(self, row_numbers, out):
        out["x"][:] = 2 ** (row_numbers[:, None] + np.arange(3))
        self.addresses.append(out["x"].ctypes.data)


@pytest.mark.parametrize(
    "name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "uint8", "uint16", "uint32", "uint64"]
)
def test_narrow_and_unsigned_fields_keep_their_dtype_and_memory(name):
    loader = fl.Loader(sampler := Values(getattr(ml_dtypes, name, name)), 4, output="torch", microbatches=1)
    tensor = loader.batch_at(0)["x"]
    assert tensor.dtype == getattr(torch, name) and tensor.data_ptr() == sampler.addresses[0]
    loader.batch_at(1)  # must not reuse the memory
    assert tensor.float().tolist() == [[[1, 2, 4], [2, 4, 8], [4, 8, 16], [8, 16, 32]]]


def test_a_dtype_that_pytorch_lacks_is_refused():
    with refuses(ValueError, "'x'", "float8_e4m3b11fnuz", "astype"):
        fl.Loader(Values(ml_dtypes.float8_e4m3b11fnuz), 1, output="torch").batch_at(0)


def excluding():
    """Its state gains a key at step 2."""
    return fl.Loader(fl.Exclude(fl.Packed(documents_of([3, 9, 5, 7]), 8), [1], from_row=3), 2, output="torch")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_pytorchs_checkpointers_save_and_restore_an_iterator(tmp_path):
    import torch.distributed.checkpoint as dcp

    batches, resumed, again = (iter(excluding()) for _ in range(3))
    assert isinstance(batches, dcp.stateful.Stateful)
    take(batches, 5)
    dcp.save({"data": batches}, checkpoint_id=tmp_path)
    dcp.load({"data": resumed}, checkpoint_id=tmp_path)
    torch.save(batches.state_dict(), file := io.BytesIO())
    again.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert resumed.get_state() == again.get_state() == batches.get_state()
    assert_same(next(resumed), next(batches))
    again.load_state_dict(batches.get_state())
    assert again.step == 6
    with refuses(ValueError, "sampler was 'Packed'"):
        iter(fl.Loader(Numbers(), 2, output="torch")).load_state_dict(batches.state_dict())
    with refuses(ValueError, "damaged"):
        again.load_state_dict({key: text[:-9] for key, text in batches.state_dict().items()})
    with pytest.raises(AttributeError, match="iter"):
        excluding().state_dict()


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_torchdata_resumes_through_the_iterator_without_replaying():
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    class Batches(torch.utils.data.IterableDataset):
        def __iter__(self):
            self.batches = iter(excluding())
            return self.batches

    first, second = (stateful.StatefulDataLoader(Batches(), batch_size=None) for _ in range(2))
    take(batches := iter(first), 5)
    second.load_state_dict(first.state_dict())
    assert_same(next(iter(second)), next(batches))
    assert second.dataset.batches.stats.batches == 1


def test_pin_memory_pins_or_says_why_not(caplog):
    batch = fl.Loader(Numbers(), 2, output="torch", pin_memory=True).batch_at(1)
    assert batch["number"].tolist() == [2, 3]
    assert batch["number"].is_pinned() != ("pin_memory=True has no effect" in caplog.text)
    with refuses(ValueError, "pin_memory", "output='torch'"):
        fl.Loader(Numbers(), 2, output="numpy", pin_memory=True)


def test_workers_pin_for_the_device_that_was_current_when_the_loader_was_made():
    """The accelerator is a mock."""
    selected = []
    with (
        mock.patch.multiple(
            torch.accelerator,
            is_available=lambda: True,
            current_accelerator=lambda: torch.device("cuda"),
            current_device_index=lambda: 3,
            device_index=lambda index: contextlib.nullcontext(selected.append(index)),
        ),
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: -tensor),
    ):
        batches = list(fl.Loader(Numbers(), 2, output="torch", pin_memory=True, stop_step=2))
    assert [batch["number"].tolist() for batch in batches] == [[0, -1], [-2, -3]] and set(selected) == {3}


@pytest.mark.parametrize("dtype", ["uint16", "int64"])
def test_ids_that_are_built_as_int64_equal_those_of_numpy(dtype):
    sizes = np.random.default_rng(0).integers(1, 90, 40)
    whole = fl.Corpus.from_arrays(np.arange(65535 - sizes.sum(), 65535).astype(dtype), np.cumsum([0, *sizes]))
    corpus = whole.select(np.arange(40)[::-1])  # so that windows cross extents
    packed = fl.Packed(corpus, 67, pad_id=-1)
    for rows in [
        fl.Windows(corpus, 67, pad=True),
        packed,
        fl.Padded(corpus, 99, side="left"),
        fl.Preferences(corpus, 99),
        fl.Exclude(packed, [3]).sampler,
        fl.Mix({"a": packed}, {"a": 1}),
        fl.Layout(fl.Packed(corpus, 67, shift=False), "huggingface"),
    ]:
        steps = {"epochs": 1} if rows.rows_per_epoch else {"stop_step": 3}
        ours, plain = (fl.Loader(rows, 7, output=output, **steps) for output in ("torch", "numpy"))
        assert_same(list(ours), list(plain))
        assert (batch := ours.batch_at(0)).get("inputs", batch.get("labels")).dtype == torch.int64
        assert all(ours.as_map_dataset()[0][name].dtype == array.dtype for name, array in plain.batch_at(0).items())


def test_large_int64_batches_bypass_the_cache_and_still_refuse_large_ids():
    rows = fl.Windows(fl.Corpus.from_arrays(np.arange(1 << 21, dtype=np.int32)), 2047)
    assert_same(fl.Loader(rows, 600, output="torch").batch_at(0), rows.rows(range(600)))
    with refuses(ValueError, 2**40):
        fl.Loader(fl.Windows(fl.Corpus.from_arrays(np.full(99, 2**40)), 40), 2, output="torch").batch_at(0)
