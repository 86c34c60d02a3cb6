import numpy as np
import pytest

import fastloader as fl
from helpers import assert_same, documents_of

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")


def test_torch_output_has_int64_ids():
    sampler = fl.Packed(documents_of([3, 9, 5]), 8, max_segments=2)
    loader = fl.Loader(sampler, 4, output="torch", rank=1, world_size=2)
    batch = next(iter(loader))
    assert_same({name: tensor.numpy() for name, tensor in batch.items()}, sampler.rows([2, 3]))
    assert [batch[name].dtype for name in ("inputs", "targets", "cu_seqlens")] == [
        torch.int64,
        torch.int64,
        torch.int32,
    ]
    assert all(spec.dtype == batch[name].numpy().dtype for name, spec in loader.spec().items())


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_samplers_work_in_dataloader_workers(tmp_path, start):
    corpus = fl.write_corpus(tmp_path, np.arange(600).reshape(-1, 6))
    sources = {"a": fl.Packed(corpus, 8), "b": fl.Windows(fl.open_corpus(tmp_path, read="pread"), 8, segments=True)}
    sampler = fl.Mix(sources, {"a": 1, "b": 1})
    expected = [sampler.rows(range(at, at + 8)) for at in range(0, 32, 8)]
    loader = torch.utils.data.DataLoader(
        range(32), 8, collate_fn=sampler.rows, num_workers=1, multiprocessing_context=start
    )
    assert_same(list(loader), expected)
