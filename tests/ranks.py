"""Two gloo processes on loopback, started once, that run the tests marked `@on_two_ranks`."""

import contextlib
import datetime
import faulthandler
import functools
import gc
import multiprocessing
import runpy
import tempfile
import traceback

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import flexgrad as fg


def _serve(rank, store, pipe):
    faulthandler.enable()
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    load = functools.cache(runpy.run_path)
    while True:
        path, name, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            test = load(path)[name].__wrapped__
            gc.freeze()  # Edits search the heap, and need not wade through torch each time.
            test(**arguments)
            pipe.send("")
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")


@functools.cache
def _pair():
    folder, context = tempfile.TemporaryDirectory(), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.distributed.fsdp", "torch.distributed.checkpoint"])
    pipes, processes = [], []
    for rank in range(2):
        ours, theirs = context.Pipe()
        arguments = rank, f"{folder.name}/store", theirs
        processes.append(context.Process(target=_serve, args=arguments, daemon=True))
        processes[-1].start()
        pipes.append(ours)
    return pipes, processes, folder


def on_two_ranks(test):
    """Run the test in both processes. Its arguments must pickle."""

    @functools.wraps(test)
    def run(**arguments):
        pipes, processes, _ = _pair()
        for pipe in pipes:
            pipe.send((test.__code__.co_filename, test.__name__, arguments))
        waiting, failures = list(pipes), []
        while waiting:
            ready = multiprocessing.connection.wait(waiting, 2 if failures else 240)
            if not ready:
                failures.append("A rank did not finish.")
                break
            for pipe in ready:
                waiting.remove(pipe)
                failure = "A rank died."
                with contextlib.suppress(EOFError):
                    failure = pipe.recv()
                failures += [failure] * bool(failure)
        # Ranks that did not fail alike may be out of step, so the next test gets new ones.
        if waiting or len({failure.partition(":")[2] for failure in failures}) > len(failures) // 2:
            _pair.cache_clear()
            for process in processes:
                process.kill()
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)

    return run


def network(seed=0):
    """Odd sizes make uneven shards, and the last layer leaves one rank with no row at all."""
    torch.manual_seed(seed)
    return nn.Sequential(
        fg.nn.BinaryConv2d(3, 5, 3, bias=True),
        nn.Flatten(),
        fg.nn.Sign(),
        fg.nn.BinaryLinear(20, 37, bias=True),
        nn.Linear(37, 6),
        nn.Tanh(),
        fg.nn.BinaryLinear(6, 1),
    ).double()


def sharded(model, **options):
    """One group for each of two layers, and one for the rest."""
    for module in model[0], model[3], model:
        fully_shard(module, **({"mesh": mesh()} | options))
    return model


@functools.cache
def mesh():
    return dist.init_device_mesh("cpu", (2,))


def optimizers_for(model, kind):
    packed, floats = fg.partition(model)
    if kind == "latent":
        first = fg.optim.Latent(packed, lambda shadows: torch.optim.Adam(shadows, lr=0.01))
    else:
        dtype = torch.int8 if kind == "bop-int8" else torch.float32
        first = fg.optim.Bop(packed, lr=0.1, threshold=1e-4, state_dtype=dtype)
    return [first, torch.optim.Adam(floats, lr=0.01)]


def train(model, optimizers, steps, shared):
    """Take the numbered steps, on this rank's half of each batch if it is `shared`."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        x = torch.randn(8, 3, 4, 4, generator=generator, dtype=torch.float64) / 4
        if shared:
            x = x.chunk(2)[dist.get_rank()]
        for optimizer in optimizers:
            optimizer.zero_grad()
        (model(x) - x.mean((1, 2, 3))[:, None]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_same(model, reference):
    """Both have the same kinds of weights, with the same values."""
    for ours, theirs in zip(
        model.state_dict().values(), reference.state_dict().values(), strict=True
    ):
        ours = whole(ours)
        assert type(ours) is type(theirs), (ours, theirs)
        assert ours.nbytes == theirs.nbytes
        torch.testing.assert_close(ours + 0.0, theirs + 0.0, rtol=1e-5, atol=1e-6)


class Scaled(fg.FlexTensor):
    """A user's type with two stored tensors: int8 values and a scale for each row."""

    stored = ("raw", "scale")

    def unpack(self):
        return self.raw * self.scale

    @classmethod
    def pack(cls, values):
        scale = values.abs().amax(1, keepdim=True).clamp(min=1e-6) / 127
        return cls((values / scale).round().to(torch.int8), scale, shape=values.shape)


class Traffic(torch.utils._python_dispatch.TorchDispatchMode):
    """Counts the bytes in the first argument of each collective."""

    def __init__(self):
        super().__init__()
        self.bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            self.bytes += sum(t.nbytes for t in torch.utils._pytree.tree_leaves(args[0]))
        return func(*args, **(kwargs or {}))
