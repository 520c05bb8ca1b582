"""`fit` with several workers."""

import torch
from safetensors.torch import load_file


def test_callbacks_stay_with_the_chosen_rank_and_move_on_when_it_dies(jobs):
    script = jobs.script("""
        torch.manual_seed(0)
        model = nn.Linear(6, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        # From the third epoch on, the rate is zero, and so nothing improves.
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: epoch < 2)

        def step(model, batch):
            time.sleep(0.002 * (1 + (RANK == 1)))
            return F.mse_loss(model(batch[0]), batch[1])

        def note(*words):
            with open("calls", "a") as file:
                print(*words, file=file)

        def start(run, index):
            note("start", index, RANK)
            if index == 2 and RANK == 1:
                os.kill(os.getpid(), signal.SIGKILL)

        def upload(path):
            note(path.name.partition("-")[2], RANK)
            wait_until("trained")  # Training must not wait for this.

        def end(run, metrics):
            note("end", len(run.history) - 1, RANK)
            if len(run.history) == 4:
                Path("trained").touch()

        history = paceline.fit(
            model, optimizer, regression(400), step, batch_size=8, epochs=9, primary=1,
            scheduler=scheduler, scheduler_interval="epoch", outer="average",
            validation=regression(16), patience=2, min_delta=1e-4, restore_best=True,
            on_epoch_start=start, on_metrics=end, on_checkpoint=upload,
            on_finish=lambda run: note("finish", RANK),
        )
        torch.save((history, model.state_dict()), f"rank-{RANK}.pt")
    """)
    job = jobs.run(3, script).finish()

    calls = [line.split() for line in (jobs.home / "calls").read_text().splitlines()]
    starts, ends = ([call[1:] for call in calls if call[0] == kind] for kind in ("start", "end"))
    assert starts[:3] == [[epoch, "1"] for epoch in "012"] and len(starts) == 4
    assert [rank == "1" for _, rank in ends] == [True, True, False, False]
    assert ["best", "1"] in calls and "final" in [call[0] for call in calls]
    assert [call[0] for call in calls].count("finish") == 1
    (history, first), (other, second) = (torch.load(jobs.home / f"rank-{r}.pt") for r in (0, 2))
    assert history == other and len(history) == 4
    (best,) = job.folder.glob("checkpoints/*-best/model.safetensors")
    torch.testing.assert_close([first, second], [load_file(best)] * 2, rtol=0, atol=0)
