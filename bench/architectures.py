"""Models of several kinds and two sizes, each with rows of data for its own `forward`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

Built = tuple[nn.Module, dict[str, Tensor]]
ROWS = 16


class UNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        widths = [width, 2 * width, 4 * width]
        self.down = nn.ModuleList(map(self.block, [3, *widths], widths))
        self.up = nn.ModuleList(self.block(3 * each, each) for each in widths[1::-1])
        self.head = nn.Conv2d(width, 3, 1)

    @staticmethod
    def block(inputs: int, outputs: int) -> nn.Module:
        first, second = (nn.Conv2d(each, outputs, 3, padding=1) for each in (inputs, outputs))
        norms = [nn.GroupNorm(8, outputs) for _ in range(2)]
        return nn.Sequential(first, norms[0], nn.SiLU(), second, norms[1], nn.SiLU())

    def forward(self, pixel_values: Tensor, labels: Tensor) -> dict[str, Tensor]:
        skips = [self.down[0](pixel_values)]
        for block in self.down[1:]:
            skips.append(block(F.avg_pool2d(skips[-1], 2)))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return {"loss": F.mse_loss(self.head(x), labels)}


def sizes(is_large: bool) -> dict[str, Any]:
    width, layers = (768, 12) if is_large else (192, 4)
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": width // 64,
        "num_hidden_layers": layers,
    }


def encoder(is_large: bool) -> Built:
    batch = {"input_ids": torch.randint(30000, (ROWS, 128)), "labels": torch.randint(2, (ROWS,))}
    return hf.BertForSequenceClassification(hf.BertConfig(**sizes(is_large))), batch


def vit(is_large: bool) -> Built:
    config = hf.ViTConfig(image_size=160, **sizes(is_large))
    batch = {"pixel_values": torch.randn(ROWS, 3, 160, 160), "labels": torch.randint(2, (ROWS,))}
    return hf.ViTForImageClassification(config), batch


def unet(is_large: bool) -> Built:
    pixels, labels = torch.randn(2, ROWS, 3, 64, 64)
    return UNet(96 if is_large else 16), {"pixel_values": pixels, "labels": labels}


def mixture(is_large: bool) -> Built:
    own = sizes(is_large)
    own |= {"intermediate_size": own["hidden_size"], "num_hidden_layers": 8 if is_large else 4}
    config = hf.MixtralConfig(vocab_size=8192, num_key_value_heads=3, use_cache=False, **own)
    tokens = torch.randint(8192, (ROWS, 128))
    return hf.MixtralForCausalLM(config), {"input_ids": tokens, "labels": tokens}


def gpt2(is_large: bool) -> Built:
    config = hf.GPT2Config(
        vocab_size=8192, bos_token_id=0, eos_token_id=0, use_cache=False, **sizes(is_large)
    )
    tokens = torch.randint(8192, (ROWS, 256))
    return hf.GPT2LMHeadModel(config), {"input_ids": tokens, "labels": tokens}


def t5(is_large: bool) -> Built:
    own = {"d_model": 512 if is_large else 256, "d_ff": 1024, "num_layers": 3, "num_heads": 4}
    config = hf.T5Config(vocab_size=8192, decoder_start_token_id=0, use_cache=False, **own)
    tokens, labels = torch.randint(8192, (2, ROWS, 96))
    return hf.T5ForConditionalGeneration(config), {"input_ids": tokens, "labels": labels}


def convnext(is_large: bool) -> Built:
    config = hf.ConvNextConfig(depths=[3, 3, 9, 3] if is_large else [1, 1, 2, 1])
    batch = {"pixel_values": torch.randn(ROWS, 3, 96, 96), "labels": torch.randint(2, (ROWS,))}
    return hf.ConvNextForImageClassification(config), batch


def whisper(is_large: bool) -> Built:
    own = {"d_model": 512 if is_large else 256, "encoder_ffn_dim": 1024, "decoder_ffn_dim": 1024}
    own |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "max_source_positions": 200}
    own |= dict.fromkeys(("pad_token_id", "bos_token_id", "decoder_start_token_id"), 0)
    config = hf.WhisperConfig(vocab_size=8192, eos_token_id=1, use_cache=False, **own)
    labels = torch.randint(8192, (ROWS, 48))
    batch = {"input_features": torch.randn(ROWS, 80, 400), "labels": labels}
    return hf.WhisperForConditionalGeneration(config), batch


def swin(is_large: bool) -> Built:
    config = hf.SwinConfig(
        image_size=112, depths=[2, 2, 6 if is_large else 2], num_heads=[3, 6, 12]
    )
    batch = {"pixel_values": torch.randn(ROWS, 3, 112, 112), "labels": torch.randint(2, (ROWS,))}
    return hf.SwinForImageClassification(config), batch


def qwen(is_large: bool) -> Built:
    own = sizes(is_large) | {"hidden_size": 768 if is_large else 384, "num_attention_heads": 6}
    config = hf.Qwen3Config(
        vocab_size=16384, num_key_value_heads=2, head_dim=64, use_cache=False, **own
    )
    tokens = torch.randint(16384, (ROWS, 192))
    return hf.Qwen3ForCausalLM(config), {"input_ids": tokens, "labels": tokens}


def poolformer(is_large: bool) -> Built:
    config = hf.PoolFormerConfig(depths=[4, 4, 12, 4] if is_large else [2, 2, 2, 2])
    batch = {"pixel_values": torch.randn(ROWS, 3, 128, 128), "labels": torch.randint(2, (ROWS,))}
    return hf.PoolFormerForImageClassification(config), batch


ARCHITECTURES: dict[str, Callable[[bool], Built]] = {
    "encoder": encoder,
    "vit": vit,
    "unet": unet,
    "mixture": mixture,
}
# Only to check the planner on.
OTHERS: dict[str, Callable[[bool], Built]] = {"gpt2": gpt2, "t5": t5, "convnext": convnext}
# The planner's models of time and memory were not developed on these.
OTHERS |= {"whisper": whisper, "swin": swin, "qwen": qwen, "poolformer": poolformer}
