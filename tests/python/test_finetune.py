"""examples/finetune_hf.py, on a small model that the test saves."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import transformers as hf

ROOT = Path(__file__).parents[2]


@pytest.fixture
def finetune(tmp_path, monkeypatch):
    config = hf.GPT2Config(
        n_layer=2, n_embd=16, n_head=2, vocab_size=384, bos_token_id=1, eos_token_id=1
    )
    hf.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    hf.ByT5Tokenizer().save_pretrained(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["finetune", f"--model={tmp_path}", *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples/finetune_hf.py"), run_name="__main__")

    return run


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 1e-3)])
def test_the_loss_follows_an_unpipelined_run(finetune, capsys, precision, tolerance):
    finetune(ROOT / "README.md", "--compare", "--steps=8", f"--precision={precision}")
    losses = re.findall(r"loss (\S+)  unpipelined (\S+)  [\d,]+ tokens/s", capsys.readouterr().out)
    assert len(losses) == 8
    for pipelined, plain in losses:
        assert float(pipelined) == pytest.approx(float(plain), rel=tolerance)


@pytest.mark.parametrize(("content", "message"), [(b"", "--length must"), (b"\xff", "UTF-8")])
def test_bad_files(finetune, tmp_path, capsys, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit):
        finetune(tmp_path / "text")
    assert message in capsys.readouterr().err
