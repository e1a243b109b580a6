"""Pipelines whose mesh the planner picks. Every rank passes the whole batch."""

import copy

import launch
import pytest
import torch
import transformers as hf
from ranks_support import RankTwins, error_of, normal, randomized, whole, words
from support import Gpt, Twins, assert_close, mlp, token_loss, tokens

import headrace as hr

MESHES = [{"pp": 4}, {"dp": 4}, {"pp": 2, "dp": 2}, {"pp": 2, "tp": 2}, {"dp": 2, "tp": 2}]


def twins_of(**options):
    twins = RankTwins(Gpt(depth=4), token_loss, **{"microbatches": None, **options})
    twins.both(lambda model: [each.detach().mul_(0.2) for each in model.parameters()])
    return twins


def train(_rank, options):
    twins = twins_of(**options)
    for step, rows in enumerate((12, 12, 7)):
        twins.step(words(step, rows, 5), target=words(step + 9, rows, 5)).descend()
    with torch.no_grad():
        assert_close(whole(twins.pipe(words(0, 9, 5))), twins.reference(words(0, 9, 5)))
    plan = twins.pipe.plan
    return plan.mesh, plan.choice.fully_shard, plan.schedule.csv(), plan.peak_bytes


@pytest.mark.parametrize("transport", ["threads", "gloo"])
def test_all_ranks_train_one_layout(transport):
    first, second = launch.run(transport, 2, train, {"mesh": "auto"})
    assert first[:3] == second[:3]
    assert len(first[3]) == 2


@pytest.mark.parametrize("fully_shard", [False, True])
@pytest.mark.parametrize("sizes", MESHES, ids=str)
def test_sizes_that_are_given_are_kept(sizes, fully_shard):
    options = {"mesh": sizes, "fully_shard": fully_shard}
    mesh, is_sharded, *_ = launch.run("ordered", 4, train, options)[0]
    assert sizes.items() <= mesh.items()
    assert is_sharded == (fully_shard and "dp" in sizes)


def accumulate(_rank, sizes):
    twins = twins_of(mesh=sizes)
    batches = [(words(i, 2 + i, 5), words(i + 9, 2 + i, 5)) for i in range(5)]
    expected = torch.stack([token_loss(twins.reference(x), y) for x, y in batches])
    expected.sum().backward()
    assert_close(twins.pipe.accumulate(batches), expected)
    twins.check_gradients()


@pytest.mark.parametrize("sizes", ["auto", {"dp": 2}, {"tp": 2}], ids=str)
def test_accumulate_deals_the_batches_out(sizes):
    launch.run("threads", 2, accumulate, sizes)


def within_a_limit(_rank, sizes):
    x, y = words(0, 16, 32), words(1, 16, 32)
    options = {"mesh": sizes, "microbatches": 1, "fully_shard": "dp" in sizes}
    free = twins_of(**options).step(x, target=y).pipe.plan
    limit = 0.7 * max(free.peak_bytes)
    plan = twins_of(memory_limit=limit, **options).step(x, target=y).pipe.plan
    assert max(plan.peak_bytes) <= limit
    assert min(stage.memory_budget for stage in plan.stages) < 1


@pytest.mark.parametrize("sizes", [{"dp": 2}, {"tp": 2}, {"pp": 2}], ids=str)
def test_a_memory_limit_under_each_kind_of_parallelism(sizes):
    launch.run("ordered", 2, within_a_limit, sizes)


def from_files(_rank, sizes, folder):
    reference = randomized(Gpt(depth=4))
    with hr.meta_parameters():
        model = Gpt(depth=4)
    pipe = hr.Pipeline(model, token_loss, mesh=sizes, weights=folder)
    x, y = words(0, 8, 5), words(1, 8, 5)
    assert_close(pipe.step(x, target=y), token_loss(reference(x), y))


@pytest.mark.parametrize("sizes", ["auto", {"tp": 2}], ids=str)
def test_a_model_on_the_meta_device(sizes, tmp_path):
    hr.Pipeline(randomized(Gpt(depth=4))).save(tmp_path)
    launch.run("threads", 2, from_files, sizes, tmp_path)


def mixture(rank, models):
    model, reference = models[rank], copy.deepcopy(models[rank])
    batch = {"input_ids": words(0, 8, 6), "labels": words(0, 8, 6), "use_cache": False}
    reference(**batch).loss.backward()
    pipe = hr.Pipeline(model, mesh={"dp": 2})
    pipe.step(**batch)
    for name, parameter in pipe.named_parameters():
        assert_close(whole(parameter.grad), reference.get_parameter(name).grad, name)
    return pipe.plan.choice


def test_experts_are_among_the_choices():
    sizes = {"hidden_size": 32, "intermediate_size": 512, "num_attention_heads": 2}
    config = hf.MixtralConfig(vocab_size=31, num_hidden_layers=2, num_key_value_heads=2, **sizes)
    model = hf.MixtralForCausalLM(config)
    choice = launch.run("threads", 2, mixture, [model, copy.deepcopy(model)])[0]
    assert choice.experts or any("experts sharded" in each for each in choice.alternatives)


def test_threads_can_only_be_stages():
    twins = Twins(Gpt(), token_loss, mesh="auto", microbatches=None)
    assert twins.step(tokens(), target=tokens()).pipe.plan.mesh["pp"] == 2
    with pytest.raises(hr.ArgumentError, match="threads can only be stages"):
        hr.Pipeline(Gpt(), token_loss, mesh={"dp": 2}).step(tokens(), target=tokens())


def with_other_batches(rank):
    pipe = hr.Pipeline(randomized(mlp()), torch.nn.functional.mse_loss, mesh={"dp": 2})
    return error_of(pipe.step, normal(rank, 8, 6), target=normal(rank, 8, 6))


def test_ranks_that_pass_different_batches_are_told():
    for error in launch.run("threads", 2, lambda rank: str(with_other_batches(rank))):
        assert "same" in error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": "best"}, '"auto"'),
        ({"mesh": {"xp": 2}}, '"xp"'),
        ({"mesh": {"pp": 0}}, "0"),
        ({"mesh": "auto", "compile": False}, "eager"),
        ({"mesh": "auto", "per_microbatch": True}, "per_microbatch"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(hr.ArgumentError, match=message):
        hr.Pipeline(mlp(), **options)
