"""One rank of PyTorch's DistributedDataParallel, for parity_test.go.

Usage: train.py CASES_JSON OUTPUT_PREFIX. Rank 0 saves each case's model.
"""

import contextlib
import json
import os
import socket
import sys

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks


class Net(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.table = nn.Embedding(30, 8, sparse=case["Sparse"])
        self.fc1 = nn.Linear(8, 16)
        self.bn = nn.BatchNorm1d(16)
        self.fc2 = nn.Linear(16, 4)
        if case["Spare"]:
            self.spare = nn.Linear(4, 4)

    def forward(self, tokens):
        return self.fc2(self.bn(self.fc1(self.table(tokens))).relu())


def join(rank, size):
    """init_process_group's own store would listen on every interface."""
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    listener = socket.create_server((host, port)).detach() if rank == 0 else None
    store = dist.TCPStore(host, port, size, rank == 0, master_listen_fd=listener)
    store = dist.PrefixStore("default_pg", store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


def train(case, rank):
    config = case["Config"]
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(
        Net(case),
        bucket_cap_mb=config["BucketBytes"] / 2**20 or None,
        find_unused_parameters=config["FindUnused"],
        static_graph=config["StaticGraph"],
    )
    if config["LocalBuffers"]:
        renamed = hasattr(model, "forward_sync_buffers")  # not in PyTorch 2.10 and 2.11
        setattr(model, "forward_sync_buffers" if renamed else "broadcast_buffers", False)
    if config["Compression"]:
        hook = getattr(default_hooks, config["Compression"] + "_compress_hook")
        model.register_comm_hook(None, hook)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(6):
        for k in range(case["Window"]):
            tokens, labels = torch.randint(30, [5]), torch.randint(4, [5])
            with contextlib.nullcontext() if k == case["Window"] - 1 else model.no_sync():
                nn.functional.cross_entropy(model(tokens), labels).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=not case["KeepGradients"])
    return model.module.state_dict()


def main():
    rank = int(os.environ["RANK"])
    join(rank, int(os.environ["WORLD_SIZE"]))
    for case in json.loads(sys.argv[1]):
        state = train(case, rank)
        if rank == 0:
            save_file(state, f"{sys.argv[2]}{case['Name']}.safetensors")
    dist.barrier()
    dist.destroy_process_group()


main()
