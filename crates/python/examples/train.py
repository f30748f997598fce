"""Data-parallel training with PyTorch, in which the ranks may share one GPU.

torchrun --nproc-per-node 4 train.py [--gpu]
"""

import argparse
import os

import allcomm.torch  # noqa: F401
import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", default="allcomm")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--gpu", action="store_true")
options = parser.parse_args()

if options.gpu:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.set_default_device("cuda")
dist.init_process_group(options.backend)

# The model learns to imitate a fixed teacher, which is the same on all ranks.
torch.manual_seed(0)
teacher = nn.Linear(32, 1).requires_grad_(False)
layers = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 1))
model = nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

# Each rank draws batches of its own.
torch.manual_seed(1 + dist.get_rank())
for step in range(1, options.steps + 1):
    batch = torch.randn(64, 32)
    loss = nn.functional.mse_loss(model(batch), teacher(batch))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        total = loss.detach()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {total.item() / dist.get_world_size():.6f}")

dist.destroy_process_group()
