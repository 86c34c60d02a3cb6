"""Replaces nanoGPT's `get_batch`, in PyTorch under DDP.

fastloader prepare TEXT... --tokenizer bytes --out data
torchrun --nproc-per-node 2 --master-addr 127.0.0.1 nanogpt_ddp.py data
"""

import sys

import torch
import torch.distributed as dist

import fastloader as fl

VOCABULARY, BLOCK_SIZE, BATCH_SIZE = 257, 64, 12
dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()


def open_split(split):
    sampler = fl.RandomWindows(fl.open_corpus(f"{sys.argv[1]}/{split}.bin"), BLOCK_SIZE, seed=1337)
    loader = fl.Loader(sampler, BATCH_SIZE * world_size, output="torch", rank=rank, world_size=world_size)
    loader.check_hosts()
    return iter(loader)


batches = {split: open_split(split) for split in ("train", "val")}


def get_batch(split):
    batch = next(batches[split])
    return batch["inputs"], batch["targets"]


torch.manual_seed(0)
layers = torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, 32), torch.nn.Linear(32, VOCABULARY))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)

for step in range(101):
    x, y = get_batch("train")
    loss = torch.nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        print(f"rank {rank} step {step} loss {loss.item():.4f}")
dist.destroy_process_group()
