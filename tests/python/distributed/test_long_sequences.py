"""Activations that are sharded along the sequence, between blocks and through attention."""

import copy

import launch
import pytest
import torch.nn.functional as F
import transformers as hf
from ranks_support import normal, whole, words
from support import assert_close

import headrace as hr

MEGATRON = {
    "*.[qkv]_proj.weight": [hr.Shard(0)],
    "*.gate_proj.weight": [hr.Shard(0)],
    "*.up_proj.weight": [hr.Shard(0)],
    "*.o_proj.weight": [hr.Shard(1)],
    "*.down_proj.weight": [hr.Shard(1)],
}


def attend(_rank, heads, length, options):
    mesh = hr.Mesh((2,))
    plain = [normal(i, 2, heads[min(i, 1)], length, 8).requires_grad_() for i in range(3)]
    cut = [hr.distribute_tensor(each, mesh, [hr.Shard(2)]) for each in plain]
    with hr.count_collectives() as count:
        outputs = [F.scaled_dot_product_attention(*each, **options) for each in (cut, plain)]
        for output in outputs:
            output.square().sum().backward()
    assert_close(whole(outputs[0]), outputs[1])
    for ours, theirs in zip(cut, plain, strict=True):
        assert_close(whole(ours.grad), theirs.grad)
    return count.counts["all_gather"], hr.placements(outputs[0])


@pytest.mark.parametrize(
    ("heads", "length", "options"),
    [
        ((4, 4), 8, {"is_causal": True}),
        ((4, 2), 7, {"is_causal": True, "enable_gqa": True}),
        ((2, 2), 6, {"attn_mask": normal(5, 2, 1, 6, 6)}),
        ((2, 2), 6, {"attn_mask": normal(5, 1, 2, 6, 6)}),
    ],
)
def test_attention_gathers_nothing_and_keeps_the_cut(heads, length, options):
    assert launch.run("threads", 2, attend, heads, length, options) == [(0, (hr.Shard(2),))] * 2


def test_heads_that_the_ranks_do_not_divide_are_gathered():
    assert launch.run("threads", 2, attend, (3, 3), 8, {"is_causal": True})[0][0] > 0


def train(_rank, models, reference, shape, plan):
    """Returns the bytes by which a sequence of twice the length raises the peak."""
    mesh, model, peaks = hr.Mesh(shape, names=("pp", "tp")), models.pop(), []
    hr.shard_module(model, mesh["tp"], plan)
    model.model.embed_tokens.register_forward_hook(
        lambda _, __, output: hr.redistribute(output, [hr.Shard(1)])
    )
    pipe = hr.Pipeline(model, mesh=mesh, microbatches=2, schedule="gpipe", split=["model.layers.2"])
    for length in (128, 64):
        model.zero_grad()
        pipe.step(input_ids=words(0, 2, length), labels=words(0, 2, length))
        peaks.append(max(pipe.plan.peak_bytes))
    assert pipe.plan.barriers == []
    for name, parameter in pipe.named_parameters():
        assert_close(whole(parameter.grad), reference.get_parameter(name).grad, name)
    return peaks[0] - peaks[1]


@pytest.mark.parametrize("plan", [{}, MEGATRON], ids=["replicated", "sharded"])
def test_a_ranks_activations_fall_with_the_size_of_the_axis(plan):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = hf.LlamaConfig(num_hidden_layers=4, vocab_size=32, use_cache=False, **sizes)
    reference = hf.LlamaForCausalLM(config)
    models = [copy.deepcopy(reference) for _ in range(2 * (1 + 4))]
    reference(input_ids=words(0, 2, 64), labels=words(0, 2, 64)).loss.backward()
    one, four = (
        launch.run("threads", 2 * ranks, train, models, reference, (2, ranks), plan)[0]
        for ranks in (1, 4)
    )
    assert four < 0.33 * one
