"""Random histories, against an oracle that keeps one parameter and one optimizer per entry."""

import io
from functools import cache

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from resize_support import ELEMENTWISE, step
from torch import nn

import flexgrad as fg

DIMS = st.sampled_from([0, 0, 1])


class History(RuleBasedStateMachine):
    @initialize(name=st.sampled_from(sorted(ELEMENTWISE)))
    def build(self, name):
        torch.manual_seed(0)
        self.make = ELEMENTWISE[name]
        self.model, self.optimizer = self.fresh()
        self.columns = 2
        self.grid = [[self.entry(value) for value in row] for row in self.weight]

    def fresh(self):
        model = nn.ParameterDict({"weight": torch.randn(3, 2, dtype=torch.float64)})
        return model, self.make(model.parameters())

    @property
    def weight(self):
        return self.model["weight"]

    def entry(self, value):
        parameter = nn.Parameter(value.detach().reshape(1).clone())
        return parameter, cache(lambda: self.make([parameter]))

    def rearrange(self, dim, sources):
        """`sources` holds an old position for each survivor, and None for each new entry."""
        rows = sources if dim == 0 else range(len(self.grid))
        columns = sources if dim == 1 else range(self.columns)
        self.grid = [
            [
                self.entry(self.weight[i, j]) if None in (row, column) else self.grid[row][column]
                for j, column in enumerate(columns)
            ]
            for i, row in enumerate(rows)
        ]
        self.columns = len(columns)

    def indices(self, data, dim):
        size = self.weight.shape[dim]
        return data.draw(st.lists(st.integers(0, size - 1), max_size=4)) if size else []

    @rule(steps=st.integers(1, 4))
    def train(self, steps):
        for _ in range(steps):
            gradient = torch.randn_like(self.weight)
            step(self.optimizer, (self.weight, gradient))
            for row, gradients in zip(self.grid, gradient, strict=True):
                for (parameter, optimizer), own in zip(row, gradients, strict=True):
                    step(optimizer(), (parameter, own))

    @precondition(lambda self: self.weight.numel() < 20)
    @rule(count=st.integers(0, 2), dim=DIMS)
    def grow(self, count, dim):
        size = self.weight.shape[dim]
        fg.grow(self.weight, count, dim, init=nn.init.normal_, optimizer=self.optimizer)
        self.rearrange(dim, [*range(size), *[None] * count])
        self.train(1)

    @rule(data=st.data(), dim=DIMS)
    def shrink(self, data, dim):
        size, remove = self.weight.shape[dim], self.indices(data, dim)[:2]
        fg.shrink(self.weight, remove, dim, optimizer=self.optimizer)
        self.rearrange(dim, [i for i in range(size) if i not in remove])

    @rule(data=st.data(), dim=DIMS)
    def reindex(self, data, dim):
        index = self.indices(data, dim)
        index = [*data.draw(st.permutations(range(self.weight.shape[dim])))[:3], *index[:2]]
        expected = self.weight.detach().index_select(dim, torch.tensor(index, dtype=torch.long))
        fg.reindex(self.weight, index, dim, optimizer=self.optimizer)
        assert torch.equal(self.weight, expected)
        self.rearrange(dim, [None if i in index[:at] else i for at, i in enumerate(index)])

    @rule(data=st.data(), dim=DIMS)
    def reset(self, data, dim):
        index = self.indices(data, dim)
        fg.reset_state(self.weight, index, dim, optimizer=self.optimizer)
        self.rearrange(dim, [None if i in index else i for i in range(self.weight.shape[dim])])

    @rule(stock=st.booleans())
    def save_and_load(self, stock):
        file = io.BytesIO()
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], file)
        file.seek(0)
        saved = torch.load(file)
        self.model, self.optimizer = self.fresh()
        fg.load_state_dict(self.model, saved[0])
        if stock:
            self.optimizer.load_state_dict(saved[1])
        else:
            fg.load_state_dict(self.optimizer, saved[1])

    @invariant()
    def agrees(self):
        expected = [parameter.item() for row in self.grid for parameter, _ in row]
        assert self.weight.shape == (len(self.grid), self.columns)
        assert self.weight.flatten().tolist() == pytest.approx(expected, rel=0, abs=1e-7)


TestHistory = History.TestCase
TestHistory.settings = settings(max_examples=30, stateful_step_count=20)
