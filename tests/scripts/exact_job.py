"""One float64 job, as a plain loop and under `exact`, with all that must come out the same.

It has token weights, samples with no tokens, a branch that few samples use and one that none do,
clipping, a schedule, accumulation and a short last batch.
"""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import paceline

EPOCHS, BATCH, ACCUMULATE, CLIP = 3, 8, 2, 0.5


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(20, 8), nn.LayerNorm(8), nn.Linear(8, 20)
        self.head.weight = self.embed.weight
        self.rare, self.unused = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, tokens, labels, rare):
        """The mean loss, which is NaN if there are no labels, and the number of labels."""
        hidden = self.embed(tokens)
        if rare.any():
            hidden = hidden + self.rare(hidden) * rare[:, None, None]
        loss = F.cross_entropy(self.head(self.norm(hidden)).transpose(1, 2), labels)
        return loss, (labels != -100).sum()


def build(samples, **loading):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(20, (samples, 5), generator=generator)
    labels = (tokens * 7 % 20).masked_fill(torch.rand(samples, 5, generator=generator) < 0.6, -100)
    # A part of weight 0 uses no parameter, where one device would give `rare` a gradient of 0.
    labels[::37, 0] = labels[-1, 0] = 1
    data = TensorDataset(tokens, labels, torch.arange(samples) % 37 == 0)
    torch.manual_seed(0)
    model = Tagger().double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    steps = EPOCHS * -(-samples // (BATCH * ACCUMULATE))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
    return model, optimizer, scheduler, DataLoader(data, BATCH, **loading)


def plain(samples):
    """The final model, and each epoch's loss per token."""
    model, optimizer, scheduler, loader = build(samples)
    losses = []
    for _ in range(EPOCHS):
        total = count = 0
        for batch in DataLoader(loader.dataset, BATCH * ACCUMULATE):
            loss, tokens = model(*batch)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            total, count = total + loss.item() * tokens.item(), count + tokens.item()
        losses.append(total / count)
    return model, losses


def paced(
    samples,
    each_part=lambda run, samples: None,
    each_step=lambda run: None,
    loading=None,
    **options,
):
    model, optimizer, scheduler, loader = build(samples, **loading or {})
    options |= {"epochs": EPOCHS, "accumulate": ACCUMULATE, "scheduler": scheduler}
    with paceline.Run(model, optimizer, loader, **{"policy": "exact"} | options) as run:
        for epoch in run.epochs():
            for batch in epoch:
                each_part(run, len(batch[0]))
                loss, tokens = model(*batch)
                run.backward(loss, weight=tokens)
                run.log(loss=(loss, tokens))
                if epoch.should_step:
                    nn.utils.clip_grad_norm_(model.parameters(), CLIP)
                    optimizer.step()
                    optimizer.zero_grad()
                    each_step(run)
    return run, model


def distance(tensors, model):
    return max((tensors[name] - p).abs().max().item() for name, p in model.named_parameters())
