"""Written for PyTorch's pipelining under torchrun. It checks its training against a plain copy."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import Schedule1F1B, SplitPoint, pipeline

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4))
plain = copy.deepcopy(model)
x, y = torch.randn(16, 8), torch.randint(4, (16,))

pipe = pipeline(model, mb_args=(x[:4],), split_spec={"2": SplitPoint.BEGINNING})
stage = pipe.build_stage(rank, torch.device("cpu"))
schedule = Schedule1F1B(stage, 4, loss_fn=nn.CrossEntropyLoss())
optimizer = torch.optim.SGD([*stage.submod.parameters(), *plain.parameters()], lr=0.1)

for _ in range(3):
    optimizer.zero_grad()
    expected = nn.functional.cross_entropy(plain(x), y)
    expected.backward()
    if rank == 0:
        schedule.step(x)
    else:
        losses = []
        schedule.step(target=y, losses=losses)
        torch.testing.assert_close(torch.stack(losses).mean(), expected)
    optimizer.step()
    dist.barrier()

for name, parameter in stage.submod.named_parameters():
    torch.testing.assert_close(parameter, plain.get_parameter(name))
print(Schedule1F1B.__module__ + " trained")
dist.destroy_process_group()
