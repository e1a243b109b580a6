"""Hugging Face's mixtures of experts, with the experts sharded over the replicas."""

import copy

import launch
import pytest
import torch
import transformers as hf
from ranks_support import error_of, randomized, whole, words
from support import assert_close

import headrace as hr

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "use_cache": False,
}
MODELS = {
    "mixtral": lambda **options: hf.MixtralForCausalLM(
        hf.MixtralConfig(num_local_experts=4, **SIZES | options)
    ),
    "qwen3-moe": lambda: hf.Qwen3MoeForCausalLM(
        hf.Qwen3MoeConfig(num_experts=4, moe_intermediate_size=16, **SIZES)
    ),
    "deepseek-v3": lambda: hf.DeepseekV3ForCausalLM(
        hf.DeepseekV3Config(
            n_routed_experts=4,
            moe_intermediate_size=16,
            first_k_dense_replace=0,
            n_group=1,
            topk_group=1,
            kv_lora_rank=8,
            q_lora_rank=8,
            qk_rope_head_dim=4,
            qk_nope_head_dim=4,
            v_head_dim=8,
            **SIZES,
        )
    ),
}
EXPERTS = {"*.experts.*": [hr.Shard(0)]}


class Experts:
    """A pipeline with sharded experts beside the plain model. Each replica passes four rows."""

    def __init__(self, model, shape, **options):
        self.mesh = hr.Mesh(shape, names=("pp", "dp"))
        self.reference, self.model = copy.deepcopy(model), model
        hr.shard_module(model, self.mesh["dp"], EXPERTS)
        self.pipe = hr.Pipeline(model, mesh=self.mesh, **{"microbatches": 2, **options})
        self.tokens = words(0, 4 * shape[1], 5)
        self.own = self.tokens.chunk(shape[1])[self.mesh["dp"].rank]

    def step(self):
        """Returns how many all-to-alls it took."""
        expected = self.reference(input_ids=self.tokens, labels=self.tokens).loss
        expected.backward()
        with hr.count_collectives() as count:
            assert_close(self.pipe.step(input_ids=self.own, labels=self.own), expected, "loss")
        plain = dict(self.reference.named_parameters())
        largest = max(each.grad.norm() for each in plain.values())
        for name, parameter in self.pipe.named_parameters():
            assert_close(whole(parameter.grad), plain[name].grad, name, scale=largest)
        return count.counts["all_to_all"]

    def descend(self):
        for parameters in (self.pipe.parameters(), self.reference.parameters()):
            optimizer = torch.optim.SGD(parameters, 0.1, foreach=True)
            optimizer.step()
            optimizer.zero_grad()


def train(_rank, models, shape, options):
    experts = Experts(models.pop(), shape, **options)
    for _ in range(2):
        exchanges = experts.step()
        experts.descend()
    with torch.no_grad():
        assert_close(
            experts.pipe(input_ids=experts.own).logits,
            experts.reference(input_ids=experts.own).logits,
        )
    experts.pipe.verify(input_ids=experts.own, labels=experts.own)
    return exchanges


def run(function, model, shape, *args, transport="ordered"):
    ranks = shape[0] * shape[1]
    models = [copy.deepcopy(model) for _ in range(ranks)]
    return launch.run(transport, ranks, function, models, shape, *args)


@pytest.mark.parametrize("name", MODELS)
def test_tokens_travel_twice_in_each_pass_of_a_pipeline(name):
    split = {"split": ["model.layers.1"], "schedule": "zb-h1"}
    assert run(train, randomized(MODELS[name]()), (2, 2), split) == [2 * 2 * 2] * 4


@pytest.mark.parametrize(
    ("shape", "options", "transport"),
    [
        ((1, 2), {}, "gloo"),
        ((1, 2), {"fully_shard": True}, "gloo-plain"),
        ((1, 3), {"fully_shard": True}, "threads"),  # the last has no expert
        ((2, 2), {"checkpoint": "always", "schedule": "zb-v"}, "ordered"),
    ],
)
def test_in_other_layouts(shape, options, transport):
    assert all(run(train, randomized(MODELS["mixtral"]()), shape, options, transport=transport))


def test_the_rest_is_fully_sharded_in_several_buckets():
    model = MODELS["mixtral"](hidden_size=384)
    assert all(run(train, model, (1, 2), {"fully_shard": True}))


def accumulate_three(_rank, models, _shape):
    model = models.pop()
    reference, pipe = copy.deepcopy(model), hr.Pipeline(model, mesh={"dp": 2})
    batches = [{"input_ids": each, "labels": each} for each in words(0, 6, 5).chunk(3)]
    pipe.prepare(**batches[0])
    assert pipe.plan.choice.experts
    pipe.accumulate(batches)
    sum(reference(**each).loss for each in batches).backward()
    for name, parameter in pipe.named_parameters():
        assert_close(whole(parameter.grad), reference.get_parameter(name).grad, name, scale=1)


def test_batches_that_a_planned_mesh_deals_out_unevenly():
    run(accumulate_three, MODELS["mixtral"](hidden_size=32, intermediate_size=2048), (1, 2))


def favour_the_first(_router, _args, output):
    logits, weights, chosen = output
    return logits, weights, torch.stack([chosen[:, 0] * 0, chosen[:, 1] % 2 + 1], 1)


@pytest.mark.parametrize("shape", [(2, 2), (1, 4)])
def test_one_expert_gets_all_tokens_and_one_gets_none(shape):
    model = randomized(MODELS["mixtral"]())
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(favour_the_first)
    assert all(run(train, model, shape, {}))


def test_with_the_routers_balance_and_hugging_faces_checkpointing():
    model = randomized(MODELS["mixtral"](output_router_logits=True, router_aux_loss_coef=1.0))
    assert all(run(train, model, (1, 2), {}))
    model = randomized(MODELS["mixtral"]())
    model.gradient_checkpointing_enable()
    assert all(run(train, model, (1, 2), {}))


def test_experts_that_run_in_a_loop_are_gathered():
    model = randomized(MODELS["mixtral"](experts_implementation="eager"))
    assert run(train, model, (1, 2), {}) == [0, 0]


def train_along_an_axis_of_their_own(_rank, models, shape):
    mesh, model = hr.Mesh(shape, names=("pp", "ep")), models.pop()
    reference, tokens = copy.deepcopy(model), words(0, 4, 5)
    hr.shard_module(model, mesh["ep"], EXPERTS)
    pipe = hr.Pipeline(model, mesh=mesh, microbatches=2)
    reference(input_ids=tokens, labels=tokens).loss.backward()
    with hr.count_collectives() as count:
        pipe.step(input_ids=tokens, labels=tokens)
    assert pipe.plan.barriers == []
    assert count.total == count.counts["all_reduce"] > 0
    for name, parameter in pipe.named_parameters():
        assert_close(whole(parameter.grad), reference.get_parameter(name).grad, name)


@pytest.mark.parametrize("name", MODELS)
def test_along_an_axis_of_their_own_no_weight_is_gathered(name):
    run(train_along_an_axis_of_their_own, randomized(MODELS[name]()), (2, 2))


def fail_and_go_on(rank, models, shape):
    experts = Experts(models.pop(), shape, fully_shard=True)
    experts.step()
    spoiled = experts.own.clone()
    spoiled[-1, -1] = 99 if experts.mesh["dp"].rank else 0
    assert "index" in str(error_of(experts.pipe.step, input_ids=spoiled, labels=experts.own))
    few = experts.own[: 1 + rank % 2]
    assert "as many micro-batches" in str(error_of(experts.pipe, input_ids=few))
    experts.step()


def test_a_replica_that_fails_stops_the_others():
    run(fail_and_go_on, randomized(MODELS["mixtral"]()), (2, 2))
