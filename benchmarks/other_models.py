"""Models of other libraries, with random weights, as their users would give them to liverange.

liverange train benchmarks/other_models.py:swin --batch 64
"""

import torch
from torch import nn
from torch.nn import functional as F


class Classifier(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, images, labels):
        return F.cross_entropy(self.body(images), labels)


def _timm(name, batch):
    import timm

    model = Classifier(timm.create_model(name, drop_path_rate=0.1))
    return model, (torch.rand(batch, 3, 224, 224), torch.zeros(batch, dtype=torch.long))


def resnet(batch=4):
    return _timm("resnet50", batch)


def efficientnet(batch=4):
    return _timm("efficientnet_b0", batch)


def convnext(batch=4):
    return _timm("convnext_tiny", batch)


def swin(batch=4):
    return _timm("swin_tiny_patch4_window7_224", batch)


class Denoiser(nn.Module):
    def __init__(self, unet):
        super().__init__()
        self.unet = unet

    def forward(self, latents, steps, text, noise):
        return F.mse_loss(self.unet(latents, steps, text).sample, noise)


def unet(batch=2, size=48):
    """Stable Diffusion's, at a fifth of its width."""
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(block_out_channels=(64, 128, 256, 256), cross_attention_dim=768)
    latents, noise = (torch.randn(batch, 4, size, size) for _ in range(2))
    steps, text = torch.randint(0, 1000, (batch,)), torch.randn(batch, 77, 768)
    return Denoiser(model), (latents, steps, text, noise)


def autoencoder(batch=1, size=128):
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(32, 64, 256),
    )
    return model, {"sample": torch.randn(batch, 3, size, size), "sample_posterior": True}


def _detector(name, batch, size):
    from torchvision.models import get_model

    model = get_model(name, weights_backbone=None, min_size=size, max_size=size, num_classes=20)
    boxes = torch.tensor([[10.0, 20.0, 120.0, 200.0], [50.0, 60.0, 180.0, 150.0]])
    targets = [{"boxes": boxes.clone(), "labels": torch.tensor([1, 2])} for _ in range(batch)]
    return model, ([torch.rand(3, size, size) for _ in range(batch)], targets)


def faster_rcnn(batch=2, size=320):
    return _detector("fasterrcnn_resnet50_fpn", batch, size)


def retinanet(batch=2, size=320):
    return _detector("retinanet_resnet50_fpn", batch, size)


def _transformers(auto, model_type, **keys):
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **keys)
    return getattr(transformers, auto).from_config(config)


_SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 6}
_TEXT = _SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 8000}
_IMAGE_TOKEN = 7999


def _prompt(batch, image_tokens, seq):
    row = [1, *[_IMAGE_TOKEN] * image_tokens, *[5] * seq]
    ids = torch.tensor([row] * batch)
    masks = {"attention_mask": torch.ones_like(ids), "use_cache": False}
    return {"input_ids": ids, "labels": ids.clone(), **masks}


def llava(batch=2, seq=100):
    """Narrow, with an image of 576 tokens in each prompt."""
    vision = _SIZES | {"num_attention_heads": 4, "image_size": 336, "patch_size": 14}
    keys = {"text_config": _TEXT, "vision_config": vision, "image_token_index": _IMAGE_TOKEN}
    model = _transformers("AutoModelForImageTextToText", "llava", **keys)
    return model, _prompt(batch, 576, seq) | {"pixel_values": torch.rand(batch, 3, 336, 336)}


def qwen_vl(batch=2, seq=100):
    """A narrow Qwen2.5-VL, with an image of 32 x 32 patches in each prompt."""
    rope = {"rope_type": "default", "mrope_section": [8, 12, 12], "rope_theta": 1e6}
    text = _TEXT | {"rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 2}
    vision = {"hidden_size": 256, "intermediate_size": 1024, "depth": 6, "num_heads": 4}
    vision |= {"out_hidden_size": 256, "fullatt_block_indexes": [2, 5]}
    keys = {"text_config": text, "vision_config": vision, "image_token_id": _IMAGE_TOKEN}
    inputs = _prompt(batch, 256, seq)
    return _transformers("AutoModelForImageTextToText", "qwen2_5_vl", **keys), inputs | {
        "pixel_values": torch.rand(batch * 32 * 32, 3 * 2 * 14 * 14),
        "image_grid_thw": torch.tensor([[1, 32, 32]] * batch),
        "mm_token_type_ids": (inputs["input_ids"] == _IMAGE_TOKEN).int(),
    }


def _tokens(batch, seq):
    return {name: torch.ones(batch, seq, dtype=torch.long) for name in ("input_ids", "labels")}


def t5(batch=4, seq=200):
    keys = {"decoder_start_token_id": 0, "use_cache": False}
    return _transformers("AutoModelForSeq2SeqLM", "t5", **keys), _tokens(batch, seq)


def vit(batch=8):
    from torchvision.models import VisionTransformer

    inputs = torch.rand(batch, 3, 224, 224), torch.zeros(batch, dtype=torch.long)
    return Classifier(VisionTransformer(224, 16, 6, 6, 384, 1536, dropout=0.1)), inputs


def lora(batch=2, seq=500):
    """peft's adapters on a narrow Llama, with transformers' own checkpointing."""
    import peft

    model = _transformers("AutoModelForCausalLM", "llama", **_TEXT, use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    config = peft.LoraConfig("CAUSAL_LM", r=16, lora_dropout=0.1, target_modules="all-linear")
    return peft.get_peft_model(model, config), _tokens(batch, seq)
