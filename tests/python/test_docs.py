"""The first example of the README and of each page runs as written."""

import re
from pathlib import Path

import torch.nn.functional as F
from support import assert_close

ROOT = Path(__file__).parents[2]


def run_example(page, names):
    exec(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1], names)


def test_the_examples(capsys):
    names = {"loss_fn": F.mse_loss}
    run_example("docs/pipeline.md", names)
    assert capsys.readouterr().out.startswith("zb-v: 4 stages on 2 ranks")
    expected = F.mse_loss(names["model"](names["x"]), names["y"])
    run_example("README.md", names)
    assert_close(names["loss"], expected)


def test_the_eager_example():
    names = {"__name__": __name__}
    run_example("docs/eager.md", names)
    assert_close(names["loss"], F.mse_loss(names["model"](names["x"]), names["y"]))


def test_the_sharding_example(capsys):
    run_example("docs/sharding.md", {})
    assert capsys.readouterr().out == "(1, (Shard(0), Replicate()))\n"


def test_the_compilers_example(capsys):
    run_example("docs/compiler.md", {})
    assert capsys.readouterr().out == "4096\n"


def test_the_transports_example():
    names = {}
    run_example("docs/transports.md", names)
    assert names["results"][2] == ((1, 0), 0)
