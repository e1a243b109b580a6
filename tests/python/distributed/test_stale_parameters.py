"""A parameter that another process trains is never read as if it were current."""

import copy
import io

import launch
import pytest
import torch
import torch.nn.functional as F
from ranks_support import RankTwins, error_of, normal, randomized, words
from support import assert_close, llama_twins, mlp
from torch import nn
from torch.optim.swa_utils import AveragedModel

import headrace as hr


def trained(**options):
    twins = RankTwins(mlp(4), split=["2"], **options)
    return twins.step(normal(0, 8, 6), target=normal(1, 8, 6)).descend()


def read_in_each_way(_rank, kind):
    average = AveragedModel(mlp(4))
    twins, x = trained(**kind), normal(0, 8, 6)
    model = twins.model
    for read in (
        lambda: model(x),
        model.state_dict,
        lambda: torch.save(model, io.BytesIO()),
        lambda: copy.deepcopy(model),
        lambda: average.update_parameters(model),
        lambda: [each.detach().sum() for each in model.parameters()],
    ):
        assert "pipe.gathered()" in str(error_of(read))
    with twins.pipe.gathered():
        assert_close(model(x), twins.reference(x))
        torch.testing.assert_close(model.state_dict(), twins.reference.state_dict())
        assert "inside gathered()" in str(error_of(twins.pipe, x))
    assert "is stale" in str(error_of(model, x))
    twins.step(x, target=x)


@pytest.mark.parametrize("transport", ["threads", "gloo"])
def test_each_read_raises_and_gathered_is_the_way_out(transport, kind):
    launch.run(transport, 2, read_in_each_way, kind)


def keep_views(_rank, kind):
    twins, x = RankTwins(mlp(4), split=["2"], **kind), normal(0, 8, 6)
    first = twins.model.state_dict()
    twins.step(x, target=x).descend()
    with twins.pipe.gathered():
        second = twins.model.state_dict()
    torch.testing.assert_close(second, twins.reference.state_dict())
    twins.step(x, target=x).descend()
    for kept in (first, second):
        assert "pipe.gathered()" in str(error_of(torch.save, kept, io.BytesIO()))
        for name, _ in twins.pipe.named_parameters():
            assert_close(kept[name], twins.reference.get_parameter(name))
    twins.step(x, target=x)
    with twins.pipe.gathered():
        third = twins.model.state_dict()
    torch.optim.SGD(twins.model.parameters(), lr=0.1).step()
    assert "pipe.gathered()" in str(error_of(torch.save, third, io.BytesIO()))


@pytest.mark.parametrize("transport", ["threads", "gloo"])
def test_a_state_dict_that_was_kept_over_a_step_raises(transport, kind):
    launch.run(transport, 2, keep_views, kind)


def keep_a_flat_tensor(_rank, kind):
    twins, x = RankTwins(mlp(4), split=["2"], **kind), normal(0, 8, 6)
    flat = nn.utils.parameters_to_vector(twins.model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, twins.model.parameters())
    for _ in range(2):
        twins.step(x, target=x).descend()
        assert "pipe.gathered()" in str(error_of(flat.sum))


def keep_an_array(rank, kind):
    twins, x = RankTwins(mlp(4), split=["2"], **kind), normal(0, 8, 6)
    first, state = next(twins.model.parameters()), twins.model.state_dict()
    arrays = [first.detach().numpy()]
    copies = {name: each.numpy().copy() for name, each in state.items()}
    twins.step(x, target=x).descend()
    with twins.pipe.gathered():
        arrays.append(first.detach().numpy())
        assert_close(first, next(twins.reference.parameters()))
    twins.step(x, target=x).descend()
    assert all(torch.from_numpy(each).isfinite().all() for each in copies.values())
    for array in map(torch.from_numpy, arrays):
        if rank == 0:
            assert_close(array, next(twins.reference.parameters()))
        else:
            assert array.isnan().all()


@pytest.mark.parametrize("keep", [keep_a_flat_tensor, keep_an_array])
def test_no_other_view_keeps_old_values(keep, kind):
    launch.run("threads", 2, keep, kind)


def use_all_gradients_at_once(_rank):
    twins, x = RankTwins(mlp(4)), normal(0, 8, 6)
    optimizer = torch.optim.LBFGS(twins.model.parameters())
    assert "such as AdamW" in str(error_of(optimizer.step, lambda: twins.pipe.step(x, target=x)))
    twins.step(x, target=x)
    for parameters in (twins.model.parameters(), twins.pipe.parameters()):
        assert "pipe.clip_grad_norm" in str(error_of(nn.utils.clip_grad_norm_, parameters, 0.01))
    expected = nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.01)
    assert_close(twins.pipe.clip_grad_norm(0.01), expected)


def test_what_needs_all_gradients_is_refused():
    launch.run("gloo", 2, use_all_gradients_at_once)


def train_all_parameters(_rank, options):
    twins = RankTwins(mlp(4))
    optimizers = [
        torch.optim.AdamW(m.parameters(), **options) for m in (twins.model, twins.reference)
    ]
    for step in range(3):
        twins.step(normal(step, 8, 6), target=normal(9, 8, 6))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_an_optimizer_on_all_of_the_models_parameters(options):
    launch.run("threads", 2, train_all_parameters, options)


def load_and_freeze(_rank):
    twins, x = trained(), normal(0, 8, 6)
    twins.model.load_state_dict(twins.reference.state_dict())
    assert_close(twins.model(x), twins.reference(x))
    model = randomized(mlp(4))
    model[0].requires_grad_(False)
    hr.Pipeline(model, F.mse_loss).step(x, target=x)
    assert model[0](x).isfinite().all()


def test_loaded_and_frozen_parameters_can_be_read():
    launch.run("threads", 2, load_and_freeze)


def save_pretrained(rank, folder):
    model = randomized(llama_twins()[0])
    pipe, ids = hr.Pipeline(model), words(0, 4, 5)
    pipe.step(input_ids=ids, labels=ids)
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert "is stale" in str(error_of(model.save_pretrained, folder / "refused"))
    with pipe.gathered():
        model.save_pretrained(folder / "whole")
    with torch.no_grad():
        logits = pipe(ids).logits
    if rank == 0:
        assert_close(type(model).from_pretrained(folder / "whole")(ids).logits, logits)


def test_save_pretrained(tmp_path):
    launch.run("gloo", 2, save_pretrained, tmp_path)
