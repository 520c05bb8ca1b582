"""The promises, checked against what the workers really hold."""

from dataclasses import dataclass, replace


def bits(spans):
    return sum((1 << end) - (1 << start) for start, end in spans)


@dataclass(frozen=True)
class Model:
    samples: tuple[int, ...]  # For each epoch, a bit for each sample that has been trained on.
    edits: tuple = ()

    def trained_on(self, epoch, mask):
        assert not self.samples[epoch] & mask, f"a sample of epoch {epoch} was trained on twice"
        samples = (*self.samples[:epoch], self.samples[epoch] | mask, *self.samples[epoch + 1 :])
        return replace(self, samples=samples)


class Oracle:
    def __init__(self, job):
        self.size = job.recipe.data.size
        self.models = {}  # By commit.
        self.cut_short = set()  # Epochs that some script chose to leave.
        self.stopped = False

    def committed(self, progress, model):
        assert self.models.setdefault(progress.commit, model) == model, "workers disagree"
        for epoch, mask in enumerate(model.samples):
            if epoch == progress.epoch:
                assert mask == bits(progress.trained), "the ledger does not match the model"
            if epoch > progress.epoch:
                assert not mask, "the model holds samples of an epoch that has not begun"
            elif epoch < progress.epoch or progress.stage in ("closing", "done"):
                whole = mask == (1 << self.size) - 1
                # A late worker's request to stop may be heard only in a later epoch.
                stopped_here = self.stopped and progress.cut and epoch == progress.epoch
                assert whole or stopped_here or epoch in self.cut_short, (
                    f"epoch {epoch} lost samples"
                )

    def finished(self, workers, epochs):
        assert workers, "no worker finished"
        assert len({worker.model for worker in workers}) == 1, "the final models differ"
        assert all(worker.module == worker.model for worker in workers)
        assert all(worker.history == workers[0].history for worker in workers)
        assert all(worker.state == workers[0].state for worker in workers), "state differs"
        if not self.stopped:
            assert workers[0].progress.epoch == epochs - 1
            assert len(workers[0].history) == epochs
