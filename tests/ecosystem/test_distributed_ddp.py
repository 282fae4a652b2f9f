import pytest
import torch
import torch.distributed as dist
from ranks import Scaled, Traffic, assert_same, network, on_two_ranks, optimizers_for, train
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import flexgrad as fg


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bop", {}),
        ("bop-int8", {"gradient_as_bucket_view": True}),
        ("latent", {"find_unused_parameters": True}),
        ("latent", {"static_graph": True}),
    ],
)
@on_two_ranks
def test_training_equals_one_process(kind, options):
    model, alone = network(seed=dist.get_rank()), network()
    train(DDP(model, **options), optimizers_for(model, kind), range(5), shared=True)
    train(alone, optimizers_for(alone, kind), range(5), shared=False)
    assert_same(model, alone)
    assert not torch.equal(model[3].weight.raw, network()[3].weight.raw)


class Zoo(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.scale = nn.Parameter(torch.randn(3))
        self.counts = nn.Parameter(fg.ints(torch.randint(2**62, (3, 5)).t()))
        self.small = nn.Parameter(fg.ints(torch.randint(100, (3,), dtype=torch.int8)))
        self.scaled = nn.Parameter(Scaled.pack(torch.randn(3, 7)))
        self.opaque = nn.Parameter(fg.wrap(torch.randint(99, (5,), dtype=torch.int16), (2, 9)))
        self.register_buffer("mask", fg.pack(torch.rand(70) < 0.5))
        self.register_buffer("mean", torch.randn(2))
        self.register_buffer("nothing", fg.pack(torch.zeros(0, 3)))
        self.register_buffer("position", fg.ints(torch.randint(2**40, ())))
        self.register_buffer("ids", fg.one_hot(torch.randint(9, (4,)), 9))

    def forward(self):
        return self.scale.sum()


def assert_same_storage(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert type(a) is type(b)
        for name in getattr(a, "stored", ["data"]):
            assert torch.equal(getattr(a, name), getattr(b, name))


@on_two_ranks
def test_every_storage_type_arrives_bit_for_bit():
    model = Zoo(dist.get_rank())
    ddp = DDP(model, find_unused_parameters=True)
    assert_same_storage(model.state_dict().values(), Zoo(0).state_dict().values())
    for buffer, other in zip(model.buffers(), Zoo(2 + dist.get_rank()).buffers(), strict=True):
        buffer.copy_(other)
    ddp()
    assert_same_storage(model.buffers(), Zoo(2).buffers())


@pytest.mark.parametrize("bias", [False, True])
@on_two_ranks
def test_first_broadcast_is_packed(bias):
    for layer in fg.nn.BinaryLinear(512, 256, bias), fg.nn.BinaryConv2d(64, 64, 3, bias=bias):
        with Traffic() as traffic:
            DDP(layer)
        stored = sum(parameter.nbytes for parameter in layer.parameters())
        assert stored <= traffic.bytes < stored + 500


@on_two_ranks
def test_collectives_move_storage_or_raise():
    ours = Zoo(dist.get_rank()).state_dict()
    for tensor in ours.values():
        dist.broadcast(tensor, 0)
    assert_same_storage(ours.values(), Zoo(0).state_dict().values())
    signs = fg.sign(torch.full((3, 40), dist.get_rank() - 0.5))
    dist.group.WORLD.broadcast([signs[1]]).wait()  # as `dist.broadcast` does on torch 2.11
    assert signs.sum(1).tolist() == ([40, -40, 40] if dist.get_rank() else [-40] * 3)
    dist.broadcast(signs, 1, async_op=True).wait()
    assert signs.sum(1).tolist() == [40, -40, 40]
    with pytest.raises(RuntimeError, match="`allreduce` cannot write to a Bits"):
        dist.all_reduce(ours["mask"])
    with pytest.raises(RuntimeError, match="cannot be gathered or scattered"):
        dist.all_gather([ours["mask"], ours["mask"].clone()], torch.zeros(70))
    with pytest.raises(RuntimeError, match="cannot be gathered or scattered"):
        dist.scatter(torch.zeros(70), [ours["mask"]] * 2, src=dist.get_rank())


@on_two_ranks
def test_zero_redundancy_shards_the_state_of_bop():
    from torch.distributed.optim import ZeroRedundancyOptimizer as Zero

    model, alone = network(), network()
    packed, floats = fg.partition(model)
    optimizers = [
        Zero(packed, fg.optim.Bop, lr=0.1, threshold=1e-4),
        Zero(floats, torch.optim.Adam, lr=0.01),
    ]
    train(DDP(model), optimizers, range(4), shared=True)
    train(alone, optimizers_for(alone, "bop"), range(4), shared=False)
    assert 0 < len(optimizers[0].optim.state) < len(packed)
    assert_same(model, alone)


@on_two_ranks
def test_updating_in_backward_is_refused():
    layer = fg.nn.BinaryLinear(8, 4)
    ddp, before = DDP(layer), layer.weight.raw.clone()
    optimizer = fg.optim.Bop(layer.parameters(), lr=1, in_backward=True)
    with pytest.raises(RuntimeError, match="in_backward=False` in distributed"):
        ddp(torch.randn(2, 8)).sum().backward()
    assert torch.equal(layer.weight.raw, before)
    assert not optimizer.state
