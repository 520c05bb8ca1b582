"""Small models and inputs for the tests of the model view."""

import pytest
import torch
from torch import nn

from paceline._monitor.model_view.observer import Observer

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Spy(Observer):
    """An `Observer` that keeps the values and views that it would send."""

    def __init__(self):
        self.logged, self.views = [], []
        super().__init__(self.logged.append, self.views.append)


class Net(nn.Module):
    """A module whose forward is the function given."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2))


def batch(size=3, width=4):
    return torch.linspace(-1, 1, size * width).reshape(size, width)


def hook_count(model):
    return sum(len(each._forward_hooks) + len(each._forward_pre_hooks) for each in model.modules())
