"""Saving, and resuming under another layout or in the plain model."""

import copy
import json
import math
import re
import zlib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from checkpoint_support import Tied, assert_equal, batch, index_of, snapshot, stepped, write_index
from safetensors.torch import load_file
from support import assert_close
from torch import nn, optim

import headrace as hr


def mlp(seed, *, dropout=0.0):
    torch.manual_seed(seed)
    blocks = [(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(dropout)) for _ in range(4)]
    return nn.Sequential(*(nn.Sequential(*block) for block in blocks))


def pipelined(model, ranks, **options):
    return hr.Pipeline(model, F.mse_loss, ranks=ranks, microbatches=4, schedule="1f1b", **options)


def train(step, optimizer, count):
    """The batches come from the default generator, so they too depend on its being restored."""
    losses = []
    for _ in range(count):
        optimizer.zero_grad()
        losses.append(step(torch.randn(8, 8), target=torch.randn(8, 8)).detach())
        optimizer.step()
    return torch.stack(losses)


def plain_step(model):
    def step(x, target):
        loss = F.mse_loss(model(x), target)
        loss.backward()
        return loss

    return step


def test_four_stages_resume_on_two_and_in_the_plain_model(tmp_path, kind):
    pipe = pipelined(mlp(0), 4, **kind)
    optimizer = optim.AdamW(pipe.parameters(), lr=0.05)
    train(pipe.step, optimizer, 3)
    assert len(pipe.plan.stages) == 4
    pipe.save(tmp_path, optimizer)
    expected = train(pipe.step, optimizer, 4)

    pipe = pipelined(mlp(1), 2, **kind)
    optimizer = optim.AdamW(pipe.parameters())
    assert pipe.load(tmp_path, optimizer) == pipe.steps == 3
    assert_close(train(pipe.step, optimizer, 4), expected, tolerance=1e-6)
    assert (len(pipe.plan.stages), pipe.steps) == (2, 7)

    model = mlp(2)
    optimizer = optim.AdamW(model.parameters())
    assert hr.load(tmp_path, model, optimizer) == 3
    assert_close(train(plain_step(model), optimizer, 4), expected, tolerance=1e-6)


def test_dropout_resumes_and_a_planned_pipeline_goes_back(tmp_path, kind):
    pipe = pipelined(mlp(0, dropout=0.5), 4, **kind)
    optimizer = optim.Adam(pipe.parameters(), lr=0.05)
    train(pipe.step, optimizer, 2)
    pipe.save(tmp_path, optimizer)
    expected = train(pipe.step, optimizer, 3)
    assert pipe.load(tmp_path, optimizer) == 2
    assert torch.equal(train(pipe.step, optimizer, 3), expected)

    pipe = pipelined(mlp(1, dropout=0.5), 2, **kind)
    optimizer = optim.Adam(pipe.parameters())
    pipe.load(tmp_path, optimizer)
    assert_close(train(pipe.step, optimizer, 3), expected, tolerance=1e-6)


def test_only_successful_steps_count():
    pipe = pipelined(mlp(0), 2, compile=False)
    x = torch.randn(8, 8)
    pipe.prepare(x, target=x)
    pipe.verify(x, target=x)
    pipe(x)
    with pytest.raises(RuntimeError):
        pipe.step(x[:, :3], target=x)
    assert pipe.steps == 0
    pipe.step(x, target=x)
    assert pipe.steps == 1


OPTIMIZERS = {
    "sgd": (optim.SGD, {}),
    "momentum": (optim.SGD, {"momentum": 0.9, "nesterov": True}),
    "amsgrad": (optim.Adam, {"amsgrad": True, "betas": (0.8, 0.9)}),
    "fused": (optim.AdamW, {"fused": True}),
    "foreach": (optim.AdamW, {"foreach": True}),
    "adagrad": (optim.Adagrad, {}),
    "rmsprop": (optim.RMSprop, {"centered": True, "momentum": 0.5}),
    "nadam": (optim.NAdam, {}),
    "asgd": (optim.ASGD, {}),
    "rprop": (optim.Rprop, {}),
    "adafactor": (optim.Adafactor, {}),
    "lbfgs": (optim.LBFGS, {"max_iter": 3}),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_goes_on_exactly(tmp_path, name):
    make, options = OPTIMIZERS[name]
    model = Tied()
    optimizer = stepped(model, make(model.parameters(), lr=0.03, **options), 2)
    hr.Pipeline(model).save(tmp_path, optimizer)
    saved = snapshot(model, optimizer)
    stepped(model, optimizer, 2)

    other = Tied()
    ways = {key: options[key] for key in ("fused", "foreach") if key in options}
    resumed = make(other.parameters(), lr=1.0, **ways)
    hr.load(tmp_path, other, resumed)
    assert_equal(snapshot(other, resumed), saved)
    assert_equal(snapshot(other, stepped(other, resumed, 2))[:2], snapshot(model, optimizer)[:2])


def test_a_fused_optimizer_gets_state_in_its_parameters_strides(tmp_path):
    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.arange(50.0).view(1, 2, 5, 5).sin()).square().sum().backward()
        optimizer.step()

    model, other = nn.Conv2d(2, 3, 3), nn.Conv2d(2, 3, 3).to(memory_format=torch.channels_last)
    optimizer, fused = optim.Adam(model.parameters()), optim.Adam(other.parameters(), fused=True)
    step(model, optimizer)
    hr.Pipeline(model).save(tmp_path, optimizer)
    hr.load(tmp_path, other, fused)
    assert fused.param_groups[0]["fused"]
    assert fused.state[other.weight]["exp_avg"].stride() == other.weight.stride()
    step(model, optimizer)
    step(other, fused)
    assert_close(other.weight, model.weight, tolerance=1e-6)


def test_groups_may_differ_while_each_has_one_set_of_options(tmp_path):
    model = mlp(0)
    groups = [{"params": model[:2].parameters(), "lr": 0.5}, {"params": model[2:].parameters()}]
    optimizer = optim.Adam(groups, lr=0.25)
    train(plain_step(model), optimizer, 1)
    hr.Pipeline(model).save(tmp_path, optimizer)

    other = mlp(1)
    rate = torch.tensor(1.0)
    regrouped = optim.Adam([{"params": other[3].parameters()}, {"params": other[0].parameters()}])
    regrouped.param_groups[0]["lr"] = rate
    hr.load(tmp_path, other, regrouped)
    assert regrouped.param_groups[0]["lr"] is rate
    assert [group["lr"] for group in regrouped.param_groups] == [0.25, 0.5]
    assert_equal(regrouped.state[other[3][0].bias], optimizer.state[model[3][0].bias])
    with pytest.raises(ValueError, match=r'holds "0.0.weight" and "2.0.weight".*separate groups'):
        hr.load(tmp_path, other, optim.Adam(other.parameters()))


def test_a_parameter_that_was_not_optimized_is_warned_of(tmp_path):
    model = mlp(0)
    hr.Pipeline(model).save(tmp_path, optim.Adam(model[1:].parameters()))
    with pytest.warns(UserWarning, match='did not hold "0.0.weight", "0.0.bias"'):
        hr.load(tmp_path, model, optim.Adam(model.parameters()))


def test_plain_values_keep_their_types(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = optim.SGD(model.parameters())
    state = {
        "numbers": [1, 1.0, True, None, -math.inf, 0.1 + 0.2, -(2**62)],
        "nested": ({"tensor": "é", "t": torch.ones(2, dtype=torch.float64)}, (), [], {}),
        "a": [torch.zeros(1)],
        "a/0": torch.ones(1),
    }
    optimizer.state[model.bias] = copy.deepcopy(state)
    hr.Pipeline(model).save(tmp_path, optimizer)
    optimizer.state[model.bias] = {"stale": 1}
    optimizer.state[model.weight] = {"stale": 1}
    hr.load(tmp_path, model, optimizer)
    assert_equal(optimizer.state[model.bias], state)
    assert model.weight not in optimizer.state


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([{1, 2}], r"SGD's state\['odd'\]\[0\] is a set"),
        ({1: 2}, r"state\['odd'\] is a dict"),
        (2**64, r"state\['odd'\] is a int"),
        (torch.eye(2).to_sparse(), r'"optimizer/bias/odd" is sparse'),
        (
            torch.ones(1, dtype=torch.complex128),
            r'"optimizer/bias/odd" has the dtype ComplexDouble',
        ),
    ],
)
def test_other_state_is_refused_before_the_folder_is_made(tmp_path, value, message):
    model = nn.Linear(2, 2)
    optimizer = optim.SGD(model.parameters())
    optimizer.state[model.bias]["odd"] = value
    with pytest.raises(ValueError, match=f"^Pipeline.save: .*{message}"):
        hr.Pipeline(model).save(tmp_path / "new", optimizer)
    assert not (tmp_path / "new").exists()


def test_wrong_arguments(tmp_path):
    class Extra(nn.Linear):
        def state_dict(self, **options):
            return super().state_dict(**options) | {"count": 1}

    pipe = hr.Pipeline(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="optimizer is a dict"):
        pipe.save(tmp_path, {})
    with pytest.raises(TypeError, match="path is a NoneType"):
        pipe.save(None)
    with pytest.raises(ValueError, match="the path is empty"):
        pipe.save("")
    with pytest.raises(ValueError, match=r"of shape \[3, 3\] that is not the model's"):
        pipe.save(tmp_path, optim.SGD(nn.Linear(3, 3).parameters()))
    with pytest.raises(ValueError, match=r'"count" .* neither a parameter nor a buffer'):
        hr.Pipeline(Extra(2, 2)).save(tmp_path)
    with pytest.raises(ValueError, match='"weight" is on the meta device'):
        hr.Pipeline(nn.Linear(2, 2, device="meta")).save(tmp_path)
    with pytest.raises(ValueError, match='"weight" is lazy'):
        hr.Pipeline(nn.LazyLinear(2)).save(tmp_path)
    with pytest.raises(ValueError, match=r"there is no checkpoint at .*: it does not exist"):
        pipe.load(tmp_path / "absent")
    assert not hr.is_checkpoint(tmp_path)
    pipe.save(f"{tmp_path}/a/b/")
    assert hr.is_checkpoint(tmp_path / "a" / "b")


def test_a_loss_functions_own_weights_are_kept_apart(tmp_path):
    model, loss_fn = nn.Linear(2, 2), nn.Bilinear(2, 2, 1)
    hr.Pipeline(model, loss_fn).save(tmp_path, optim.SGD(loss_fn.parameters()))
    other = nn.Bilinear(2, 2, 1)
    hr.Pipeline(model, other).load(tmp_path, optim.SGD(other.parameters()))
    assert_equal(other.state_dict(), loss_fn.state_dict())
    assert hr.load(tmp_path, model) == 0
    assert load_file(*tmp_path.glob("*.safetensors")).keys() == {"weight", "bias"}


def test_the_safetensors_package_alone_loads_the_model_and_zlib_agrees(tmp_path):
    model = Tied()
    optimizer = stepped(model, optim.Adam(model.parameters()))
    for _ in range(2):
        hr.Pipeline(model).save(tmp_path, optimizer)
    other = Tied()
    other.load_state_dict(
        {name: t for file in tmp_path.glob("*.safetensors") for name, t in load_file(file).items()}
    )
    assert_equal(other.state_dict(), model.state_dict())
    index = index_of(tmp_path)
    assert "scale" not in index["model"]
    for name, record in (index["model"] | index["training"]).items():
        (piece,) = record["pieces"]
        stored = load_file(tmp_path / piece["file"])[name]
        assert zlib.crc32(stored.numpy().tobytes()) == piece["crc32"]


DTYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64
complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
float4_e2m1fn_x2"""


def test_every_dtype_and_layout(tmp_path):
    def holder(seed):
        torch.manual_seed(seed)
        module = nn.Module()
        for name in DTYPES.split():
            raw = torch.randint(2 if name == "bool" else 100, (3, 24), dtype=torch.uint8)
            module.register_buffer(f"of_{name}", raw.view(getattr(torch, name)))
            module.register_buffer(f"strided_{name}", raw.clone().view(getattr(torch, name)).T[1:])
        module.register_buffer("scalar", torch.randn(()))
        module.register_buffer("empty", torch.randn(0, 3))
        module.register_buffer("expanded", torch.randn(3).expand(2, 3))
        module.register_buffer("conjugate", torch.randn(3, dtype=torch.complex64).conj())
        with torch.inference_mode():
            module.register_buffer("inference", torch.randn(3))
        return module

    def raw(tensors):
        return {
            name: (t.dtype, t.shape, t.resolve_conj().flatten().clone().view(torch.uint8).tolist())
            for name, t in tensors.items()
        }

    model, other = holder(0), holder(1)
    hr.Pipeline(model).save(tmp_path)
    hr.load(tmp_path, other)
    assert raw(other.state_dict()) == raw(model.state_dict())
    assert raw(load_file(*tmp_path.glob("*.safetensors"))) == raw(model.state_dict())


def test_a_zero_tensor_with_no_memory_is_saved(tmp_path):
    model = nn.BatchNorm1d(3)
    model.running_var = torch._efficientzerotensor(3)
    hr.Pipeline(model).save(tmp_path)
    assert_equal(load_file(*tmp_path.glob("*.safetensors"))["running_var"], torch.zeros(3))


def test_a_step_that_cpp_saved_as_a_number_becomes_a_tensor(tmp_path):
    model = Tied()
    optimizer = stepped(model, optim.Adam(model.parameters()), 2)
    hr.Pipeline(model).save(tmp_path, optimizer)
    saved, index = snapshot(model, optimizer), index_of(tmp_path)
    for record in index["optimizer"].values():
        record["state"]["step"] = 2
    write_index(tmp_path, index)
    hr.load(tmp_path, model, stepped(model, optimizer))
    assert_equal(snapshot(model, optimizer), saved)


def test_memory_grows_by_a_tensor_and_not_by_the_model(tmp_path):
    def kilobytes(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    model = nn.ParameterList(torch.randn(1024, 1024).T for _ in range(24))
    pipe = hr.Pipeline(model)
    for call in (pipe.save, pipe.load):
        try:
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:
            pytest.skip("the peak of resident memory cannot be reset here")
        before = kilobytes("VmRSS")
        call(tmp_path)
        assert kilobytes("VmHWM") - before < 6 * 4096


def test_version_1_still_opens():
    """The folder is never written again: it stands for the checkpoints that users have."""
    folder = Path(__file__).parents[1] / "checkpoint" / "version1"
    assert json.loads((folder / "headrace.index.json").read_text())["version"] == 1
    model = Tied()
    optimizer = optim.Adam(model.parameters())
    assert hr.load(folder, model, optimizer) == 2
    assert torch.equal(model.head.weight, torch.arange(20.0).view(5, 4))
    assert model.norm.num_batches_tracked == 4
    group, state = optimizer.param_groups[0], optimizer.state[model.head.weight]
    assert (group["lr"], group["betas"], state["step"]) == (0.25, (0.5, 0.75), 2)
    assert torch.equal(state["exp_avg"], -model.head.weight)
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(7)))
    model(batch())
