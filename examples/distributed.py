"""Train a binary network on several processes, and widen it halfway through.

torchrun --standalone --nproc-per-node 2 examples/distributed.py --engine fsdp
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import flexgrad as fg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--engine", choices=["ddp", "fsdp"], default="ddp")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--checkpoint", help="a folder to save the model and its optimizers in")
parser.add_argument("--init-method", default="env://", help="where the processes meet")
args = parser.parse_args()

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", args.init_method, rank=rank, world_size=ranks)
torch.manual_seed(0)  # FSDP keeps each rank's own initial values, so they must start alike.
teacher = torch.randn(64, 4)
model = nn.Sequential(fg.nn.BinaryLinear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))
if args.engine == "ddp":
    runner = DistributedDataParallel(model)
else:
    runner = fully_shard(model, mesh=dist.init_device_mesh("cpu", (ranks,)))
packed, floats = fg.partition(model)
optimizers = [fg.optim.Bop(packed, lr=1e-2, threshold=1e-4), torch.optim.Adam(floats, lr=1e-2)]

torch.manual_seed(1 + rank)  # Each rank draws its own data.
for step in range(args.steps + 1):
    if step == args.steps // 2:
        graph = fg.trace(model, torch.zeros(2, 64))
        graph.grow(model[0], 32, optimizer=optimizers, also=runner)
    x = torch.randn(128, 64)
    runner.zero_grad()  # After the forward pass, it would miss FSDP's shards.
    loss = F.cross_entropy(runner(x), (x @ teacher).argmax(1))
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    if step % max(args.steps // 4, 1) == 0 and rank == 0:
        weight = model[0].weight
        held = weight.to_local() if args.engine == "fsdp" else weight
        print(f"step {step}: loss {loss:.3f}, {len(weight)} units, {held.nbytes} bytes on rank 0")

if args.checkpoint:
    model_state, optimizer_state = get_state_dict(runner, optimizers)
    dcp.save({"model": model_state, "optim": optimizer_state}, checkpoint_id=args.checkpoint)

# A gloo thread that frees a tensor while Python exits aborts the process. This handle keeps the
# last collectives' tensors, so that the main thread frees them.
finished = dist.barrier(async_op=True)
finished.wait()
dist.destroy_process_group()
