"""Profiles and tags, which hook into the script's own passes."""

import copy
import io
import time
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from paceline._monitor.model_view import profile
from paceline._monitor.model_view.observer import Observer

from support.models import Net, Spy, batch, hook_count, mlp, needs_cuda

pytestmark = pytest.mark.filterwarnings("error:watch|the tag|profiling")

ALL_PASSES = profile.WARM_UP_PASSES + profile.TIMED_PASSES


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_profiling_times_training_passes_and_then_lets_go(device):
    slow = [Net(lambda self, x: time.sleep(0.002) or x * 2) for _ in range(2)]
    model = nn.Sequential(nn.Linear(4, 4), *slow).to(device)
    spy = Spy()
    spy.watch(model, batch(), profile=True)
    for _ in range(ALL_PASSES):
        assert len(spy.views) == 1
        with torch.no_grad():
            model(batch().to(device))
        model(batch().to(device))
    timed = spy.views[1]
    assert (timed.passes, hook_count(model)) == (profile.TIMED_PASSES, 0)
    assert 0.003 < timed.nodes[2].time_s == timed.groups[0].time_s < timed.forward_s
    assert timed.nodes[0].time_s is None
    spy.close()
    assert len(spy.views) == 2


def test_closing_publishes_a_partial_profile_without_recomputed_passes():
    model = Net(lambda self, x: checkpoint(self.body, x, use_reentrant=False), body=mlp())
    spy = Spy()
    spy.watch(model, batch(), profile=True)
    for _ in range(profile.WARM_UP_PASSES + 2):
        model(batch()).sum().backward()
    spy.close()
    timed = spy.views[1]
    assert (timed.passes, hook_count(model)) == (2, 0)
    assert sum(node.time_s or 0 for node in timed.nodes) < timed.forward_s


def test_copies_and_saved_models_have_only_the_users_hooks():
    model, spy = mlp(), Spy()
    model[0].register_forward_hook(print)
    spy.watch(model, batch(), profile=True)
    spy.tag(model[0], "first")
    file = io.BytesIO()
    torch.save(model, file)
    assert b"paceline" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for copied in (copy.deepcopy(model), loaded):
        copied(batch())
        assert hook_count(copied) == 1
    assert not spy.logged
    spy.close()
    assert hook_count(model) == hook_count(copy.deepcopy(model)) == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_tags_survive_compilation_without_a_graph_break(device):
    model, spy = mlp().to(device), Spy()
    spy.watch(model, batch(), profile=True)
    spy.tag(model[0], "first")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    x = batch().to(device)
    for _ in range(2):
        compiled(x).sum().backward()
    with torch.no_grad():
        compiled(x)
        expected = model[0](x).mean().item()
    assert [each["first/mean"].item() for each in spy.logged] == pytest.approx([expected] * 2)
    with pytest.warns(UserWarning, match="compiled model"):
        spy.watch(compiled, batch(), profile=True)


@pytest.mark.parametrize(
    "output",
    [
        torch.tensor([-4.0, 0, 0, 2], requires_grad=True),
        torch.tensor([-4, 0, 0, 2]),
        (None, {"x": torch.tensor([-4, 0, 0, 2], dtype=torch.bfloat16)}),
        torch.tensor([-4.0, 0, 0, 2]).to_sparse(),
    ],
)
def test_a_tag_logs_statistics(output):
    module, spy = nn.Identity(), Spy()
    spy.tag(module, "t")
    module(output)
    (logged,) = spy.logged
    assert {key: value.item() for key, value in logged.items()} == pytest.approx(
        {"t/mean": -0.5, "t/std": 4.75**0.5, "t/absmax": 4, "t/zeros": 0.5}
    )
    assert {(each.shape, each.dtype, each.requires_grad) for each in logged.values()} == {
        ((), torch.float32, False)
    }
    module(torch.empty(0, 3))
    assert len(spy.logged) == 1


@needs_cuda
def test_a_tag_never_waits_for_the_gpu():
    module, spy, x = nn.ReLU(), Spy(), batch().cuda()
    spy.tag(module, "t")
    torch.cuda.set_sync_debug_mode("error")
    try:
        module(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert spy.logged[0]["t/zeros"].item() == 0.5


def test_a_tag_counts_a_frozen_backbone_but_not_validation_or_the_example():
    def forward(self, x):
        with torch.no_grad():
            x = self.backbone(x)
        return F.relu(self.head(x))

    model, spy = Net(forward, backbone=nn.Linear(4, 4), head=nn.Linear(4, 2)), Spy()
    spy.tag(model.backbone, "backbone")
    spy.watch(model, batch())
    spy.tag(model.head, "head")
    with torch.no_grad():
        model(batch())
    model.eval()(batch())
    assert not spy.logged
    model.train().backbone.eval()
    model(batch())
    assert [next(iter(each)) for each in spy.logged] == ["backbone/mean", "head/mean"]


def test_a_frozen_module_counts_without_a_watched_model():
    module, spy = nn.Linear(4, 4).requires_grad_(False).eval(), Spy()
    spy.tag(module, "t")
    module(batch())
    assert len(spy.logged) == 1


def test_a_failing_tag_warns_once_and_training_goes_on():
    model = mlp()
    Observer(lambda values: 1 / 0, print).tag(model[0], "first")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            model(batch()).sum().backward()
    assert [str(each.message) for each in caught] == [
        "the tag 'first' could not be logged: ZeroDivisionError: division by zero"
    ]
