"""Small PyTorch models. Each function returns (module, inputs), and its parameters are sizes."""

import torch
import transformers
from torch import nn
from torch.nn import functional as F


class Lambda(nn.Module):
    """`function(x, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


class Block(nn.Module):
    def __init__(self, width, index=0, dropout=0.0):
        super().__init__()
        self.index, self.dropout = index, dropout
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x + F.dropout(self.mlp(x), self.dropout, self.training)


class Stack(nn.Module):
    def __init__(self, blocks, width=32, kept=()):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(50, width), nn.ModuleList(blocks)
        self.head, self.kept = nn.Linear(width, 50), kept

    def forward(self, tokens):
        x, features = self.embedding(tokens), []
        for index, block in enumerate(self.blocks):
            x = block(x)
            if index in self.kept:
                features.append(x)
        return F.cross_entropy(self.head(sum(features, x)).flatten(0, 1), tokens.flatten())


def tokens(batch, seq):
    return torch.ones(batch, seq, dtype=torch.long)


def stack(batch=2, seq=16):
    return Stack(Block(32, index) for index in range(6)), (tokens(batch, seq),)


def noisy(batch=8, seq=256):
    return Stack((Block(128, dropout=0.1) for _ in range(2)), 128), (tokens(batch, seq),)


def convolutions(batch=2, size=32):
    def forward(x, first, norm, second):
        y = F.max_pool2d(F.relu(norm(first(x)), inplace=True), 3, 2, 1)
        z = second(y)
        z += y
        return z.mean()

    layers = nn.Conv2d(3, 8, 7, 2, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, padding=1)
    return Lambda(forward, *layers), (torch.zeros(batch, 3, size, size),)


def unet(batch=2, size=32):
    """It runs only where `size` is a multiple of 4."""

    def forward(x, down, up):
        skip = down(x)
        low = F.interpolate(F.avg_pool2d(skip, 4), scale_factor=4)
        return up(torch.cat([low, skip], 1)).square().mean()

    return Lambda(forward, nn.Conv2d(3, 8, 1), nn.Conv2d(16, 3, 1)), (
        torch.zeros(batch, 3, size, size),
    )


def checkpointed(batch=2, seq=16):
    def forward(x, first, second):
        x = torch.utils.checkpoint.checkpoint(first, x, use_reentrant=False)
        return torch.utils.checkpoint.checkpoint(second, x, use_reentrant=True).sum()

    return Lambda(forward, Block(32), Block(32)), (torch.zeros(batch, seq, 32),)


def recurrent(batch=2, seq=8):
    model = Lambda(lambda x, lstm: lstm(x)[0].sum(), nn.LSTM(16, 32, batch_first=True))
    return model, (torch.zeros(batch, seq, 16),)


def chunked(batch=2, seq=16):
    """A Python loop that grows with `seq`."""

    def forward(x, linear):
        return torch.cat([linear(part).tanh() for part in x.split(8, 1)], 1).sum()

    return Lambda(forward, nn.Linear(16, 16)), (torch.zeros(batch, seq, 16),)


def config(model_type, **keys):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 5, "vocab_size": 300}
    return {"model_type": model_type, "num_attention_heads": 4, **sizes, **keys}


def built(keys, auto="AutoModelForCausalLM", **options):
    return getattr(transformers, auto).from_config(
        transformers.AutoConfig.for_model(**keys), **options
    )


def llama(batch=2, seq=16):
    ids = tokens(batch, seq)
    keys = config("llama", num_key_value_heads=2, use_cache=False)
    return built(keys), {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}


def masked(batch=4, seq=250):
    """T5's bias takes CUDA's other fused attention, which pads its rows."""
    keys = {"model_type": "t5", "d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 2}
    keys |= {"num_heads": 4, "vocab_size": 300, "decoder_start_token_id": 0, "use_cache": False}
    ids = tokens(batch, seq)
    return built(keys, "AutoModelForSeq2SeqLM"), {"input_ids": ids, "labels": ids}
