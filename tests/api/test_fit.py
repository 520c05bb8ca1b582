"""`fit` with one worker, against the loops that it stands for."""

import copy
import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import paceline

X = torch.randn(150, 4, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(X, X.sum(1, keepdim=True))


def build(dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(dtype)
    return model, torch.optim.SGD(model.parameters(), lr=0.05)


def step(model, batch):
    return F.mse_loss(model(batch[0]).float(), batch[1])


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp32", None), ("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_it_gives_the_bits_of_the_usual_loop(precision, dtype):
    loader = DataLoader(DATA, 8)
    model, optimizer = build()
    history = paceline.fit(model, optimizer, loader, step, epochs=2, clip=0.5, precision=precision)

    plain, optimizer = build()
    scaler = torch.amp.GradScaler("cpu", enabled=precision == "fp16")
    for batch in [*loader] * 2:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = step(plain, batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert len(history) == 2 and history[1]["loss"] < history[0]["loss"]


@pytest.mark.parametrize("by_tokens", [False, True])
def test_four_batches_of_16_match_one_of_64_down_to_the_short_last_group(by_tokens):
    def masked(model, batch):
        kept = batch[0][:, 0] > 1.2  # Some batches of 16 have none.
        return F.mse_loss(model(batch[0])[kept], batch[1][kept]), kept.sum()

    results = []
    for size, accumulate in [(16, 4), (64, 1)]:
        model, optimizer = build()
        history = paceline.fit(
            model,
            optimizer,
            DataLoader(DATA, size),
            masked if by_tokens else step,
            epochs=2,
            accumulate=accumulate,
            clip=1.0,
        )
        results.append((model.state_dict(), history))

    torch.testing.assert_close(*results)


def scripted(values, **options):
    """The validation gives these values in turn. Returns the model, and its weights by epoch."""
    model, optimizer = build()
    weights, now = [], {}
    history = paceline.fit(
        model,
        optimizer,
        DataLoader(DATA, 50),
        step,
        epochs=len(values),
        validation=DATA,
        score=lambda model, batch: {"score": values[now["epoch"]]},
        metric="val_score",
        on_epoch_start=lambda run, index: now.update(epoch=index),
        on_metrics=lambda run, metrics: weights.append(copy.deepcopy(model.state_dict())),
        dir="run",
        resume=True,
        keep_checkpoints=1,
        **options,
    )
    return model, weights, history


def test_it_stops_when_patience_runs_out_and_keeps_the_best():
    values = [5, 3, float("nan"), 2.95, 4, 0, 0]
    model, weights, history = scripted(values, patience=3, min_delta=0.1, keep_best=True)

    assert len(history) == 5
    best, final = sorted(Path("run/checkpoints").iterdir())
    assert best.name.endswith("-best") and final.name.endswith("-final")
    torch.testing.assert_close(load_file(best / "model.safetensors"), dict(weights[3]))
    torch.testing.assert_close(model.state_dict(), weights[4])

    again, weights_again, _ = scripted(values, patience=3, min_delta=0.1, restore_best=True)
    assert weights_again == []
    torch.testing.assert_close(again.state_dict(), weights[3])


def test_an_epoch_that_is_resumed_does_not_replace_its_better_self():
    for max_steps, value in [(2, 0.1), (3, 0.9)]:
        options = {"max_steps": max_steps, "keep_best": True, "dir": "run", "resume": True}
        paceline.fit(
            *build(),
            DATA,
            step,
            batch_size=8,
            validation=DATA,
            score=lambda *_, v=value: v,
            **options,
        )

    (best,) = Path("run/checkpoints").glob("*-best/checkpoint.json")
    assert json.loads(best.read_text())["progress"]["step"] == 2


def test_bare_validation_data_is_collated_and_a_callback_can_give_the_metric():
    ragged = [torch.ones(1 + at % 3, 4) for at in range(8)]
    history = paceline.fit(
        *build(),
        DataLoader(ragged, 4, collate_fn=torch.cat),
        lambda model, batch: model(batch).mean(),
        epochs=9,
        validation=ragged,
        on_evaluation=lambda run, scores: run.log(bleu=1),
        metric="bleu",
        patience=2,
    )

    assert [metrics.keys() for metrics in history] == [{"loss", "val_loss", "bleu"}] * 3


def test_higher_can_be_better():
    model, weights, _ = scripted([1, 3, 2], mode="max", restore_best=True)

    torch.testing.assert_close(model.state_dict(), weights[1])


def test_callbacks_come_in_order_with_what_they_are_promised():
    calls, paths = [], []
    history = paceline.fit(
        *build(),
        DATA,
        lambda model, batch: {"loss": step(model, batch), "size": len(batch[0])},
        batch_size=75,
        epochs=2,
        validation=DATA,
        on_epoch_start=lambda run, index: calls.append(index),
        on_evaluation=lambda run, scores: calls.append(sorted(scores)),
        on_metrics=lambda run, metrics: calls.append(metrics),
        on_checkpoint=paths.append,
        on_finish=lambda run: calls.append(run.progress),
    )

    scores = ["val_loss", "val_size"]
    assert calls == [0, scores, history[0], 1, scores, history[1], 1.0]
    assert history[0].keys() == {"loss", "size", *scores}
    assert paths[-1].name.endswith("-final") and all(path.is_dir() for path in paths)


def test_an_error_in_on_checkpoint_is_raised():
    with pytest.raises(ZeroDivisionError):
        paceline.fit(*build(), DATA, step, batch_size=75, epochs=1, on_checkpoint=lambda _: 1 / 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": None}, "and then step(model, batch)"),
        ({"step": lambda model, batch: model(batch[0])}, "a tensor of shape [75, 1] as the loss"),
        ({"step": lambda model, batch: {"mse": 1}}, "step gave nothing as the loss"),
        ({"step": lambda m, b: step(m, b).detach()}, "a detached tensor"),
        ({"step": lambda m, b: (step(m, b), -1)}, "the weight of 'loss' is -1"),
        ({"clip": 0}, "clip is 0"),
        ({"precision": "half"}, "precision is 'half'"),
        ({"patience": 0}, "patience is 0"),
        ({"patience": 1, "metric": "accuracy"}, "the epoch's metrics are ['loss']"),
        ({"metric": "loss"}, "need patience or keep_best"),
        ({"score": step}, "score needs validation="),
        ({"validation": []}, "the validation data is empty"),
        ({"on_metrics": "print"}, "must be a function"),
        ({"patient": 1}, "unknown setting 'patient'"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    arguments = {"step": step, "batch_size": 75, "epochs": 1} | change

    with pytest.raises(paceline.UsageError, match=re.escape(message)):
        paceline.fit(*build(), DATA, **arguments)
