"""Checks the guarantees against the final weights that real workers reported."""

import torch


def assert_one_model(results):
    """All workers ended with the same bits in every tensor, and with the same history."""
    first, *others = (result["model"] for result in results.values())
    for other in others:
        assert list(other) == list(first)
        for name, tensor in first.items():
            assert torch.equal(_bytes(tensor), _bytes(other[name])), f"{name} differs"
    histories = [result["history"] for result in results.values()]
    assert all(history == histories[0] for history in histories)


def times_trained(model):
    """For each epoch and sample, how many times it reached the weights of a `kit.Cells`."""
    return (model["cells"] > 0).sum(dim=(0, 1))


def assert_exactly_once(results):
    """All workers ended with one `kit.Cells`, which has each sample of each epoch once."""
    assert_one_model(results)
    counts = times_trained(next(iter(results.values()))["model"])
    assert not (counts == 0).any(), f"never trained: {(counts == 0).nonzero()[:10].tolist()}"
    assert not (counts > 1).any(), f"trained twice: {(counts > 1).nonzero()[:10].tolist()}"


def finish(jobs, job, ranks):
    """Release a run with `hold='go'`, and check that exactly these ranks complete it."""
    jobs.touch("go")
    results = job.finish().results()
    assert list(results) == ranks
    assert_exactly_once(results)
    assert [result["is_primary"] for result in results.values()].count(True) == 1
    return results


def _bytes(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8)
