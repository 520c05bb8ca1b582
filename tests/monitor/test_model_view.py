"""What `watch` draws."""

import dataclasses
import random

import msgspec
import numpy as np
import pytest
import torch
from torch import nn

from paceline._monitor.model_view import view
from paceline._protocol.errors import UsageError
from paceline._protocol.model import ModelView

from support.models import Net, Spy, batch, hook_count, mlp, needs_cuda

pytestmark = pytest.mark.filterwarnings("error:watch|the tag|profiling")

SVG = '<svg xmlns="http://www.w3.org/2000/svg"><text>größe</text></svg>'


class Residual(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.drop = nn.Dropout(0.1)
        self.linear = nn.Linear(width, width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.linear(self.drop(x))
        y += x
        return self.relu(y)


def watched(model, example, **options):
    spy = Spy()
    spy.watch(model, example, **options)
    (seen,) = spy.views
    assert msgspec.json.decode(msgspec.json.encode(seen), type=ModelView) == seen
    assert all(edge.source < edge.target for edge in seen.edges)
    return seen


def flow(seen, only_residual=False):
    names = [
        node.name if node.role in ("module", "parameter") else node.kind for node in seen.nodes
    ]
    edges = [edge for edge in seen.edges if edge.residual or not only_residual]
    return {f"{names[edge.source]}>{names[edge.target]}" for edge in edges}


def repeats(seen):
    return [group.repeat for group in seen.groups if group.repeat > 1]


def test_a_chain_has_its_shapes_and_counts():
    model = mlp()
    model[0].requires_grad_(False)
    seen = watched(model, batch())
    assert flow(seen) == {"input>0", "0>1", "1>2", "2>3", "3>output"}
    assert (seen.label, seen.parameters, seen.trainable, seen.frozen) == ("Sequential", 74, 34, 40)
    assert (seen.nodes[1].shape, seen.nodes[1].parameters, seen.nodes[1].frozen) == ((3, 8), 40, 40)
    assert not seen.notes


def test_a_model_without_parts_is_one_node():
    assert [node.kind for node in watched(nn.Linear(4, 2), batch()).nodes] == [
        "input",
        "Linear",
        "output",
    ]


def test_a_residual_edge_goes_round_idle_dropout_and_survives_in_place_operations():
    seen = watched(Residual(), batch())
    assert flow(seen, only_residual=True) == {"input>add"}
    assert {"input>drop", "drop>linear", "linear>add", "add>relu", "relu>output"} < flow(seen)


def test_writes_through_views_carry_data():
    def forward(self, x):
        out = x.new_zeros(3, 4)
        out[:, :2] = self.left(x)
        out[:, 2:] = self.right(x).relu()
        return out

    seen = watched(Net(forward, left=nn.Linear(4, 2), right=nn.Linear(4, 2, bias=False)), batch())
    assert flow(seen) == {"input>left", "input>right", "left>copy", "right>copy", "copy>output"}


def test_repeated_blocks_fold():
    seen = watched(nn.Sequential(*(Residual() for _ in range(12)), nn.Linear(4, 2)), batch())
    assert repeats(seen) == [12]
    assert seen.parameters == 12 * 20 + 10
    assert flow(seen, only_residual=True) == {"input>add"}
    assert "0.relu>12" in flow(seen)


def test_a_repeating_pattern_of_layers_folds():
    layers = [layer for _ in range(5) for layer in (nn.Linear(4, 4), nn.ReLU())]
    seen = watched(nn.Sequential(*layers), batch())
    assert (repeats(seen), flow(seen)) == ([5], {"input>0", "0>1", "1>output"})


def test_frozen_blocks_fold_apart_from_trained_ones():
    model = nn.Sequential(*(Residual() for _ in range(5)))
    model[:2].requires_grad_(False)
    assert repeats(watched(model, batch())) == [2, 3]


def test_heads_side_by_side_fold_as_parallel():
    heads = nn.ModuleList(nn.Linear(4, 2) for _ in range(6))
    model = Net(lambda self, x: torch.cat([head(x) for head in self.heads], 1), heads=heads)
    (group,) = watched(model, batch()).groups
    assert (group.repeat, group.parallel) == (6, True)


def test_folding_hides_no_skip_edge():
    def forward(self, x):
        early = self.a(x)
        return torch.cat([early, self.c(self.b(early))], 1)

    seen = watched(Net(forward, **{name: nn.Linear(4, 4) for name in "abc"}), batch())
    assert flow(seen, only_residual=True) == {"a>cat"}
    assert repeats(seen) == [2]


def test_a_transformer_shows_its_layers_despite_the_fast_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 4).eval()
    mask = torch.tensor([[False, False, True], [False] * 3])
    seen = watched(model, {"src": torch.ones(2, 3, 8), "src_key_padding_mask": mask})
    assert repeats(seen) == [4]
    assert flow(seen, only_residual=True) == {"input>add", "layers.0.norm1>add"}
    assert not seen.notes
    assert torch.backends.mha.get_fastpath_enabled()


def test_recurrent_layers_and_unrolled_cells():
    def forward(self, x):
        state = None
        for step in self.lstm(x)[0]:
            state = self.cell(step, state)
        return state

    model = Net(forward, lstm=nn.LSTM(4, 5), cell=nn.GRUCell(5, 5))
    seen = watched(model, torch.ones(50, 2, 4))
    assert (repeats(seen), flow(seen)) == ([50], {"input>lstm", "lstm>cell", "cell>output"})


def test_tied_weights_count_once_and_bare_parameters_show():
    def forward(self, ids):
        return self.head(self.embed(ids) + self.position)

    position = nn.Parameter(torch.zeros(3, 4))
    model = Net(forward, embed=nn.Embedding(9, 4), head=nn.Linear(4, 9, False), position=position)
    model.head.weight = model.embed.weight
    seen = watched(model, torch.tensor([[1, 2, 3]]))
    assert seen.parameters == 36 + 12
    assert [node.name for node in seen.nodes if node.shared] == ["head"]
    assert "position>add" in flow(seen)


def test_the_branch_that_the_example_takes_is_drawn():
    def forward(self, x):
        return self.yes(x) if x.sum() > 0 else self.no(x)

    seen = watched(Net(forward, yes=nn.Linear(4, 1), no=nn.Linear(4, 1)), torch.ones(1, 4))
    assert flow(seen) == {"input>yes", "yes>output"}
    assert seen.notes == ("Not drawn, as the example did not reach them: no.",)


def test_dataclasses_and_mappings_go_in_and_out():
    @dataclasses.dataclass(frozen=True)
    class Pair:
        left: torch.Tensor
        right: dict

    def forward(self, pair, scale):
        return Pair(self.linear(pair.left) * scale, {"raw": pair.right["x"].add_(1)})

    pair = Pair(batch(), {"x": torch.zeros(2)})
    seen = watched(Net(forward, linear=nn.Linear(4, 2)), {"pair": pair, "scale": 2})
    ends = [node.name for node in seen.nodes if node.role != "module"]
    assert ends == ["pair.left", "left", "pair.right.x", "right.raw"]
    assert not pair.right["x"].any()


def test_a_lazy_model_is_counted_but_stays_lazy():
    model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d())
    assert watched(model, batch()).parameters == 56
    assert model[0].has_uninitialized_params()
    assert model(batch(width=6)).shape == (3, 8)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_part_is_one_node():
    model = nn.Sequential(torch.jit.script(mlp()), nn.Tanh())
    assert flow(watched(model, batch())) == {"input>0", "0>1", "1>output"}
    assert model[0].training


def test_wrappers_change_nothing():
    model = mlp()
    plain = watched(model, batch())
    assert watched(nn.DataParallel(torch.compile(model, backend="eager")).cpu(), batch()) == plain
    model[3] = torch.compile(model[3], backend="eager")
    assert watched(model, batch()) == plain


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("only_trains", [False, True])
def test_watching_leaves_no_trace(device, only_trains):
    def forward(self, ids):
        assert self.training or not only_trains
        self.calls += 1
        self.seen.append(random.random() + np.random.rand())
        self.count += 1
        self.scale.data = self.scale.data * 2
        return self.body(self.embed(ids)) * torch.rand(1, device=device)

    embed, scale = nn.Embedding(5, 4, max_norm=0.1), nn.Parameter(torch.ones(1))
    model = Net(forward, embed=embed, body=mlp(), scale=scale, calls=0, seen=[])
    model.register_buffer("count", torch.zeros(()))
    model.to(device).body[2].eval()

    def state():
        return (
            {name: value.tolist() for name, value in model.state_dict().items()},
            [module.training for module in model.modules()],
            [parameter.grad for parameter in model.parameters()],
            (model.calls, list(model.seen), hook_count(model), torch.cuda.is_initialized()),
            torch.get_rng_state().tolist(),
            torch.cuda.get_rng_state().tolist() if device == "cuda" else None,
            (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
        )

    before = state()
    assert watched(model, torch.tensor([0, 1, 2])).edges
    assert state() == before


def test_watching_between_forward_and_backward_under_autocast_keeps_gradients():
    model = mlp()
    with torch.autocast("cpu"):
        watched(model, batch())
        loss = model(batch()).sum()
        watched(model, batch())
    loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("example", "cause"), [(None, "no example"), (torch.ones(3, 5), "cannot be multiplied")]
)
def test_without_a_working_example_the_tree_is_shown(example, cause):
    model = nn.Sequential(*(Residual() for _ in range(3)))
    with pytest.warns(UserWarning, match=cause):
        seen = watched(model, example)
    assert (seen.edges, repeats(seen), hook_count(model)) == ((), [3], 0)
    assert cause in seen.notes[0]
    assert seen.digest == watched(model, batch()).digest


def test_the_digest_follows_structure_alone():
    digest = watched(mlp(), batch()).digest
    assert len(bytes.fromhex(digest)) == 32
    assert watched(mlp().double().requires_grad_(False), batch(7).double()).digest == digest
    other = mlp()
    other[2].p = 0.1
    assert watched(other, batch()).digest != digest


@pytest.mark.parametrize("nested", [False, True])
def test_a_large_model_is_collapsed_and_says_so(nested):
    layers = [nn.LeakyReLU(at / 1000) for at in range(600)]
    if nested:
        layers = [nn.Sequential(*layers[at : at + 10]) for at in range(0, 600, 10)]
    seen = watched(nn.Sequential(*layers), batch())
    assert len(seen.nodes) == (62 if nested else view.MAX_NODES)
    assert len(seen.edges) == len(seen.nodes) - 1
    assert "collapsed" in seen.notes[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_drawing_is_read_from_a_file(tmp_path, encoding):
    path = tmp_path / "model.svg"
    path.write_text(f'<?xml version="1.0" encoding="{encoding}"?>\n{SVG}', encoding=encoding)
    assert watched(mlp(), None, svg=path).svg == watched(mlp(), None, svg=str(path)).svg == SVG


def test_a_drawing_gets_the_namespace_that_browsers_need():
    assert watched(mlp(), None, svg="<svg><text>größe</text></svg>").svg == SVG


@pytest.mark.parametrize(
    ("svg", "message"),
    [
        (f"<svg>{' ' * 1_000_000}</svg>", "larger than 1 MB"),
        ("missing.svg", "missing.svg cannot be read"),
        ("<svg>\n<g></svg>", "mismatched tag on line 2"),
        ("<html/>", "not SVG"),
        (b"<svg/>", "text or a path"),
    ],
    ids=range(5),
)
def test_a_bad_drawing_is_refused(svg, message):
    with pytest.raises(UsageError, match=message):
        watched(mlp(), batch(), svg=svg)


def test_misuse_is_refused():
    spy, model = Spy(), mlp()
    spy.tag(model[0], "first")
    spy.tag(model[0], "first")
    with pytest.raises(UsageError, match="another module"):
        spy.tag(model[1], "first")
    with pytest.raises(UsageError, match="not a str"):
        spy.tag("first", model[0])
    with pytest.raises(UsageError, match="not a function"):
        spy.watch(mlp, batch())


def test_weight_normalisation_stays_inside_its_layer():
    old, new = nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm
    model = nn.Sequential(old(nn.Linear(4, 4)), new(nn.Linear(4, 2)))
    seen = watched(model, batch())
    assert (flow(seen), seen.notes) == ({"input>0", "0>1", "1>output"}, ())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_a_packed_sequence_is_one_argument(device):
    packed = nn.utils.rnn.pack_sequence([batch(3), batch(2)])
    seen = watched(nn.Sequential(nn.GRU(4, 4)).to(device), packed)
    assert flow(seen) >= {"input>0", "0>output"}


def test_layers_fold_when_each_ones_output_is_returned():
    def forward(self, x):
        return {"states": [x := layer(x) for layer in self.layers]}

    seen = watched(Net(forward, layers=nn.ModuleList(Residual() for _ in range(6))), batch())
    assert (repeats(seen), seen.nodes[-1].name) == ([6], "states (6)")
