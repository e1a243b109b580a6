"""`accumulate` takes the user's own micro-batches."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support import (
    Around,
    Twins,
    around,
    assert_close,
    assert_same_buffers,
    assert_same_gradients,
    layered_gpt,
    mlp,
    rows,
    token_loss,
    tokens,
)
from torch import nn

import headrace as hr


def compare(twins, batches, losses, scale=1):
    expected = torch.stack(losses)
    (scale * expected.sum()).backward()
    assert_close(twins.pipe.accumulate(batches, loss_scale=scale), expected)
    assert_same_gradients(twins.model, twins.reference)


@pytest.mark.parametrize("schedule", ["auto", "1f1b", "zb-v"])
def test_batches_of_any_shapes_and_number(schedule, kind):
    twins = Twins(layered_gpt(), token_loss, schedule=schedule, **kind)
    for shapes in ([(2, 5), (1, 9), (3, 2)], [(1, 3)], [(1 + i % 2, 2 + i % 3) for i in range(9)]):
        batches = [(tokens(*shape), tokens(*shape)) for shape in shapes]
        losses = [token_loss(twins.reference(x), y) for x, y in batches]
        compare(twins, iter(batches), losses, scale=0.5)
    assert twins.pipe.steps == 3


def test_each_is_a_batch_of_its_own(kind):
    def loss_fn(out, y):
        return F.mse_loss(out, y, reduction="sum"), len(y)

    twins = Twins(around(lambda m, h: m.norm(h), norm=nn.BatchNorm1d(6)), loss_fn, **kind)
    batches = [{"input": rows(count), "target": rows(count)} for count in (4, 7, 5)]
    pairs = [loss_fn(twins.reference(each["input"]), each["target"]) for each in batches]
    compare(twins, batches, [total / count for total, count in pairs])
    assert_same_buffers(twins.model, twins.reference)


def test_qwen2_vl_whose_patches_are_not_in_rows():
    config = hf.Qwen2VLConfig(
        text_config={
            **{"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2},
            **{"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 31},
            **{"bos_token_id": 0, "eos_token_id": 0},
            "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]},
        },
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2},
        image_token_id=30,
        vision_start_token_id=29,
    )

    def batch(*sides):
        ids = tokens(len(sides), 12) % 29
        for row, side in enumerate(sides):
            ids[row, 0], ids[row, 1 : 1 + side * side // 4] = 29, 30
        return {
            "input_ids": ids,
            "labels": ids,
            "mm_token_type_ids": (ids == 30).int(),
            "pixel_values": torch.randn(sum(side * side for side in sides), 3 * 2 * 14 * 14),
            "image_grid_thw": torch.tensor([[1, side, side] for side in sides]),
        }

    twins = Twins(hf.Qwen2VLForConditionalGeneration(config), None)
    batches = [batch(2), batch(4, 2), batch(6)]
    compare(twins, batches, [twins.reference(**each).loss for each in batches])
    twins.step(**batch(2, 4, 2))


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ([], ValueError, "batches is empty"),
        ({"input": rows()}, TypeError, "batches is a dict. Pass a list"),
        ([rows()], TypeError, "batch 0 is a Tensor, but must be a dict"),
        ([(rows(), rows()), (torch.ones(3, 5), rows(3))], RuntimeError, "cannot be multiplied"),
    ],
)
def test_bad_batches_change_nothing(batches, error, message, kind):
    twins = Twins(mlp(), **kind)
    with pytest.raises(error, match=message):
        twins.pipe.accumulate(batches)
    twins.step(rows(), target=rows())


def test_each_batch_computes_with_the_state_that_the_last_one_left():
    def warm_up(model, h, _x):
        model.steps.add_(1)
        return h * model.steps.clone()

    model = Around(warm_up, steps=nn.Buffer(torch.zeros(())))
    nn.utils.parametrizations.spectral_norm(model.first)
    reference, batches = copy.deepcopy(model), [(rows(n), rows(n)) for n in (3, 4, 3)]
    expected = torch.stack([F.mse_loss(reference(x), y) for x, y in batches])
    expected.sum().backward()
    pipe = hr.Pipeline(model, F.mse_loss)
    assert_close(pipe.accumulate(batches), expected)
    for name, parameter in pipe.named_parameters():
        assert_close(parameter.grad, reference.get_parameter(name).grad, name)
    assert_same_buffers(model, reference)
