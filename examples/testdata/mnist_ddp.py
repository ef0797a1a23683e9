"""Trains the MLP of examples/mnist for one epoch with PyTorch's DDP, under torchrun."""

import gzip
import sys

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(784, 256), nn.Linear(256, 10)

    def forward(self, x):
        return self.fc2(self.fc1(x).relu())


def read(name, header):
    with gzip.open(f"{sys.argv[1]}/train-{name}-ubyte.gz") as file:
        return torch.frombuffer(bytearray(file.read()[header:]), dtype=torch.uint8)


dist.init_process_group("gloo")
pixels = read("images-idx3", 16).view(-1, 784).float() / 255
dataset = TensorDataset(pixels, read("labels-idx1", 8).long())
torch.manual_seed(42)
model = nn.parallel.DistributedDataParallel(MLP())
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for x, y in DataLoader(dataset, 64, sampler=DistributedSampler(dataset, seed=42)):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
if dist.get_rank() == 0:
    save_file(model.module.state_dict(), sys.argv[2])
dist.barrier()
dist.destroy_process_group()
