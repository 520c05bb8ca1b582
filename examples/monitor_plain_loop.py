"""Give an ordinary PyTorch loop the dashboard and the report, without `Run`.

python examples/monitor_plain_loop.py --dashboard 3000
"""

import argparse

import torch
from torch import nn
from torch.nn import functional as F

import paceline


def main() -> None:
    parser = argparse.ArgumentParser(description="Watch a plain loop learn a ring.")
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--dashboard", type=int, metavar="PORT")
    args = parser.parse_args()

    torch.manual_seed(0)
    points = torch.randn(8192, 2)
    inside = (points.norm(dim=1) < 1.2).long()
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    with paceline.Monitor(epochs=args.epochs, dashboard=args.dashboard) as monitor:
        monitor.watch(model, points[:1])
        monitor.set_metadata(vars(args))
        for _ in range(args.epochs):
            for batch in torch.randperm(len(points)).split(64):
                loss = F.cross_entropy(model(points[batch]), inside[batch])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                monitor.log(loss=loss)
            monitor.end_epoch({"accuracy": (model(points).argmax(1) == inside).float().mean()})

    monitor.save_html("report.html")


if __name__ == "__main__":
    main()
