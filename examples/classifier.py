"""A model of one's own: `liverange train examples/classifier.py:make --batch 64`."""

import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm = nn.GroupNorm(8, width)

    def forward(self, x):
        return x + F.silu(self.norm(self.conv(x)))


class Classifier(nn.Module):
    def __init__(self, width=128, depth=12, classes=10):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 4, stride=4)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Linear(width, classes)

    def forward(self, images, labels):
        features = self.blocks(self.stem(images)).mean((2, 3))
        return F.cross_entropy(self.head(features), labels)


def make(batch=2, size=224):
    """The integer parameters are the dimensions. No weight is allocated when liverange calls it."""
    images, labels = torch.zeros(batch, 3, size, size), torch.zeros(batch, dtype=torch.long)
    return Classifier(), (images, labels)
