"""Every sample reaches the final weights once, with no fault in the way."""

import pytest

from support.checks import assert_exactly_once


@pytest.mark.parametrize(
    ("workers", "arguments"),
    [
        pytest.param(3, "1003, 3, batch_size=8", id="ragged last batch"),
        pytest.param(4, "7, 3, batch_size=4", id="fewer batches than workers"),
        pytest.param(2, "1, 3", id="one sample"),
        pytest.param(3, "203, accumulate=3", id="accumulation"),
        pytest.param(2, "203, policy='sync', loader={'num_workers': 1}", id="sync"),
        pytest.param(2, "803, 3, loader={'num_workers': 2}", id="loader processes"),
        pytest.param(
            2, "803, 3, loader={'num_workers': 1, 'persistent_workers': True}", id="persistent"
        ),
    ],
)
def test_each_sample_is_trained_once(jobs, workers, arguments):
    job = jobs.run(workers, jobs.script(f"train_cells({arguments})")).finish()

    results = job.results()
    assert list(results) == list(range(workers))
    assert_exactly_once(results)
    samples = int(arguments.partition(",")[0])
    for metrics in results[0]["history"]:
        assert metrics["sample"] == pytest.approx((samples - 1) / 2)
    assert [result["is_primary"] for result in results.values()].count(True) == 1
    assert job.records("alert") == []
    assert job.err == ""


def test_the_check_sees_a_repeat_and_a_gap(jobs):
    script = jobs.script("""
        def meddle(run, epoch, model):
            if epoch.index == 1 and claim("once"):
                model(0, torch.tensor([5])).backward()

        train_cells(40, each_batch=meddle)
    """)
    results = jobs.run(2, script).finish().results()

    with pytest.raises(AssertionError, match=r"trained twice: \[\[0, 5\]\]"):
        assert_exactly_once(results)
    for result in results.values():
        result["model"]["cells"][:, :, 1, 9] = 0
    with pytest.raises(AssertionError, match=r"never trained: \[\[1, 9\]\]"):
        assert_exactly_once(results)


def test_fixed_shares_set_the_split(jobs):
    job = jobs.run(2, "--shares", "1,3", jobs.script("train_cells(1600, 1, step_s=0)")).finish()

    assert_exactly_once(job.results())
    shares = [share for round_ in job.records("round") for share in round_["shares"]]
    assert sum(s["samples"] for s in shares if s["rank"] == 1) == pytest.approx(1200, abs=40)
