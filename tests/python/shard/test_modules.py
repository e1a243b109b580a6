"""Unmodified models and optimizers on sharded parameters."""

import copy
import functools

import pytest
import torch
import transformers
from shard_models import LENGTH, WIDTH, Block, Gpt, batch, by_columns_then_rows, gpt_plan
from shard_support import assert_same, collectives, numbers, on_mesh
from torch import nn

import headrace as hr
from headrace import Replicate, Shard

pytestmark = pytest.mark.filterwarnings("error:.* has no sharding rule")

R = Replicate()


def assert_same_gradients(model, reference):
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert hr.placements(ours.grad) == hr.placements(ours), name
        assert_same(ours.grad, theirs.grad, name)


@pytest.mark.parametrize("is_input_sharded", [False, True])
def test_a_block_does_two_all_reduces_each_way(is_input_sharded):
    reference = Block().double()
    expected = numbers(3, LENGTH, WIDTH).requires_grad_()
    reference(expected).square().sum().backward()

    def main(mesh):
        block = copy.deepcopy(reference)
        hr.shard_module(block, mesh, by_columns_then_rows(prefix=""))
        x = numbers(3, LENGTH, WIDTH).requires_grad_()
        x = hr.distribute_tensor(x, mesh, [R]) if is_input_sharded else x
        y, forward = collectives(block, x)
        _, backward = collectives(y.square().sum().backward)
        assert forward == backward == {"all_reduce": 2}
        assert_same(x.grad, expected.grad)
        assert_same_gradients(block, reference)

    on_mesh(main, shape=(2,))


OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9),
    "adamw": functools.partial(torch.optim.AdamW, eps=1e-4),
    "adamw, foreach": functools.partial(torch.optim.AdamW, eps=1e-4, foreach=True),
    "adamw, fused": functools.partial(torch.optim.AdamW, eps=1e-4, fused=True),
    "adafactor": functools.partial(torch.optim.Adafactor, eps=(1e-4, 1e-3)),
}


def train(model, name, place=lambda tensor: tensor):
    optimizer = OPTIMIZERS[name](model.parameters(), lr=0.01)
    losses = []
    for step in range(3):
        optimizer.zero_grad()
        loss = model(*map(place, batch(step)))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("name", "first"), [*((name, R) for name in OPTIMIZERS), ("adamw, fused", Shard(0))], ids=str
)
def test_training_follows_one_device(name, first):
    initial = Gpt(dropout=0.2).double()
    reference = copy.deepcopy(initial)
    torch.manual_seed(1)
    expected = train(reference, name)

    def main(mesh):
        model = hr.shard_module(copy.deepcopy(initial), mesh, gpt_plan(first))
        torch.manual_seed(1)
        losses = train(model, name, lambda rows: hr.distribute_tensor(rows, mesh, [Shard(0), R]))
        assert losses == pytest.approx(expected, rel=1e-9)
        for pair in zip(model.parameters(), reference.parameters(), strict=True):
            assert_same(pair[0], pair[1].detach())

    on_mesh(main)


def test_a_cut_vocabulary_is_never_gathered():
    initial = Gpt()

    def main(mesh):
        model = hr.shard_module(copy.deepcopy(initial), mesh, gpt_plan())
        rows = [hr.distribute_tensor(each, mesh, [Shard(0), R]) for each in batch(0)]
        return set(collectives(lambda: model(*rows).backward())[1])

    assert on_mesh(main) == [{"all_reduce"}] * 6


def test_llama():
    config = transformers.LlamaConfig(
        vocab_size=21,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    reference = transformers.LlamaForCausalLM(config)
    tokens = batch(0)[0]
    reference(tokens, labels=tokens).loss.backward()
    plan = {f"*.{name}_proj.weight": [R, Shard(0)] for name in ("q", "k", "v", "gate", "up")}
    plan |= {f"*.{name}_proj.weight": [R, Shard(1)] for name in ("o", "down")}
    plan |= {"lm_head.weight": [R, Shard(0)]}

    def main(mesh):
        model = hr.shard_module(copy.deepcopy(reference), mesh, plan)
        rows = hr.distribute_tensor(tokens, mesh, [Shard(0), R])
        _, used = collectives(lambda: model(rows, labels=rows).loss.backward())
        assert set(used) == {"all_reduce"}
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(hr.full_tensor(ours.grad), theirs.grad)

    on_mesh(main)


def test_a_convolutional_network_by_batch():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    initial = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3)).double()
    reference, x = copy.deepcopy(initial), numbers(4, 2, 6, 6)
    reference(x).square().mean().backward()

    def main(mesh):
        model = hr.shard_module(copy.deepcopy(initial), mesh, {})
        rows = hr.distribute_tensor(x, mesh, [Shard(0), Shard(0)])
        assert set(collectives(lambda: model(rows).square().mean().backward())[1]) == {"all_reduce"}
        assert_same_gradients(model, reference)
        for pair in zip(model.buffers(), reference.buffers(), strict=True):
            assert_same(*pair)

    on_mesh(main)


def test_one_ranks_infinity_stops_every_ranks_step():
    def main(mesh):
        weight = nn.Parameter(hr.distribute_tensor(torch.ones(6), mesh, [Shard(0), Shard(0)]))
        optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.amp.GradScaler("cpu")
        scaler.scale((weight * torch.tensor([1, 1, 1, torch.inf, 1, 1])).sum()).backward()
        scaler.step(optimizer)
        assert_same(weight, torch.ones(6))

    on_mesh(main)


def test_parameters_stay_the_same_objects_and_take_the_first_ranks_values():
    def main(mesh):
        model = nn.Linear(4, 6)
        nn.init.constant_(model.weight, mesh.rank + 1)
        weight = model.weight
        hr.shard_module(model, mesh, {"w*": [Shard(0), Shard(1)]})
        assert model.weight is weight
        assert (hr.to_local(weight).shape, hr.placements(model.bias)) == ((2, 2), (R, R))
        assert_same(weight, torch.ones(6, 4))
        model.double().load_state_dict({"weight": numbers(6, 4), "bias": numbers(6)})
        assert_same(copy.deepcopy(model).weight, numbers(6, 4))

    on_mesh(main)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"blocks.*.upp.weight": [R, R]}, r'pattern "blocks.\*.upp.weight" matches no parameter'),
        ({"tokens.*": [R, Shard(0)], "head.*": [R, Shard(1)]}, "Give it one layout"),
        ({"*.up.*": [R, Shard(1)]}, r'"blocks.0.up.bias": Shard\(1\) is out of range'),
    ],
)
def test_a_bad_plan_changes_nothing(plan, message):
    def main(mesh):
        model = Gpt()
        with pytest.raises(ValueError, match=f"shard_module: .*{message}"):
            hr.shard_module(model, mesh, plan)
        assert not any(map(hr.is_sharded, model.parameters()))

    on_mesh(main)


def test_ranks_with_different_models():
    def main(mesh):
        with pytest.raises(ValueError, match=r'"weight", Float of shape \[6, 4\].*\[6, 5\]'):
            hr.shard_module(nn.Linear(4 + (mesh.rank == 3), 6), mesh, {})

    on_mesh(main)
