"""A plain tensor that meets a sharded one must be the same on every rank."""

import pytest
import torch
import torch.nn.functional as F

import headrace as hr

WAYS = {
    "other values": lambda rank: torch.full((4, 8), 1.0 + rank),
    "another order": lambda rank: torch.arange(32.0).view(4, 8).roll(rank, 1),
    "dropout": lambda _rank: F.dropout(torch.ones(4, 8)),
}


def multiply(make, wrap=lambda function: function):
    def main(rank):
        weight = hr.distribute_tensor(torch.ones(8, 6), hr.Mesh((2,)), [hr.Shard(0)])
        try:
            return hr.full_tensor(wrap(lambda x, w: (x @ w).relu())(make(rank), weight))
        except (RuntimeError, hr.ArgumentError) as error:
            assert hr.full_tensor(torch.ones(4, 8) @ weight).eq(8).all()  # the mesh still works
            return error

    return hr.spawn(2, main)


@pytest.mark.parametrize("wrap", [lambda function: function, hr.compile])
@pytest.mark.parametrize("name", WAYS)
def test_one_that_differs_is_an_error_on_every_rank(name, wrap):
    for result in multiply(WAYS[name], wrap):
        assert "differs between rank 0 and rank 1. Pass it through distribute_tensor" in str(result)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_two_elements_that_have_changed_places_are_a_difference(dtype):
    def main(rank):
        x = torch.zeros(4000, dtype=dtype)
        x[1001 + rank] = 1
        return hr.full_tensor(x * hr.distribute_tensor(x * 0, hr.Mesh((2,)), [hr.Shard(0)]))

    with pytest.raises(RuntimeError, match="differs between rank 0 and rank 1"):
        hr.spawn(2, main)


def test_rounding_is_no_difference():
    for result in multiply(lambda rank: torch.full((4, 8), 1 + rank * 1e-6)):
        torch.testing.assert_close(result, torch.full((4, 6), 8.0))


def test_one_rank_alone_reads_a_tensor_that_differs_only_in_a_number():
    def main(rank):
        x = hr.distribute_tensor(torch.ones(8), hr.Mesh((2,)), [hr.Shard(0)])
        first, second = (x * 2).sum(), (x * 3).sum()
        return (second if rank else first).item()

    with pytest.raises(RuntimeError, match="The ranks disagree"):
        hr.spawn(2, main)


def test_a_write_through_data_to_a_shard_that_is_a_copy():
    def main(_rank):
        x = hr.distribute_tensor(torch.ones(4, 2), hr.Mesh((2,)), [hr.Shard(0)])
        hr.to_local(x[3]).data.zero_()
        return x + 1

    with pytest.raises(RuntimeError, match="did not reach its base"):
        hr.spawn(2, main)


def test_a_difference_is_reported_only_once():
    def main(rank):
        model = torch.nn.Linear(4, 4)
        pipe = hr.Pipeline(model, F.mse_loss, fully_shard=True)
        pipe.step(torch.ones(2, 4), target=torch.ones(2, 4))
        with pytest.raises(RuntimeError, match="call the pipeline"):
            model(torch.full((2, 4), 1.0 + rank)).sum().item()
        return pipe.clip_grad_norm(1).item(), hr.full_tensor(model.bias).tolist()

    first, second = hr.spawn(2, main)
    assert first == second


def test_a_norm_that_one_rank_takes_while_the_other_steps():
    def main(rank):
        model = torch.nn.Linear(4, 4)
        pipe = hr.Pipeline(model, F.mse_loss, fully_shard=True, timeout=10)
        pipe.step(torch.ones(2, 4), target=torch.ones(2, 4))
        try:
            if rank == 0:
                model.weight.grad.norm().item()
            pipe.step(torch.ones(2, 4), target=torch.ones(2, 4))
        except (RuntimeError, hr.Error) as error:
            return str(error)

    assert "such as a pipeline's step" in hr.spawn(2, main)[0]
