"""A forked worker must look like one that started cold, or other tests would prove less."""

import json
import signal

import pytest
import torch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, nothing is forked")

LOOKS_AROUND = """
    import numpy, psutil, random, tempfile

    me = psutil.Process()
    shown, ours = me.environ(), ("PACELINE_", "TORCHINDUCTOR_")
    print(json.dumps({
        "forked": "fork_server" in sys.modules,
        "dice": [random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.double).item()],
        "same": {
            "argv": [sys.argv, sys.orig_argv, [w for w in me.cmdline() if w and not w.isdigit()]],
            "main": [__name__, __file__, sys.path, os.getcwd(), tempfile.gettempdir()],
            "env": {n: v == shown.get(n) for n, v in os.environ.items() if not n.startswith(ours)},
            "fds": me.num_fds(),
            "leads": os.getsid(0) == os.getpgid(0) == os.getpid(),
            "signals": [str(signal.getsignal(n)) for n in sorted(signal.valid_signals())],
            "streams": [[type(s.buffer).__name__, s.line_buffering] for s in (sys.stdout, sys.stderr)],
            "threads": torch.get_num_threads(),
        },
    }))
"""


@pytest.mark.parametrize("launched", [True, False])
def test_a_fork_sees_what_a_new_process_does_but_has_its_own_seeds(jobs, launched):
    script, env = jobs.script(LOOKS_AROUND), {"TMPDIR": str(jobs.home), "OMP_NUM_THREADS": "2"}

    def look(**options):
        if launched:
            job = jobs.run(1, script, "a b", env=env, **options).finish(status=2)  # It has no Run.
        else:
            job = jobs.alone(script.name, "a b", env=env, **options).finish()
        return json.loads(job.out.removeprefix("[0] "))

    cold, forks = look(cold=True), [look() for _ in range(3)]

    assert not cold["forked"] and all(fork["forked"] for fork in forks)
    assert forks[0]["same"] == cold["same"]
    assert len({number for fork in forks for number in fork["dice"]}) == 9


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("sys.exit(7)", 7),
        ("1 / 0", 1),
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
        ("os.killpg(0, signal.SIGINT); time.sleep(60)", -signal.SIGINT),
    ],
)
def test_a_fork_ends_with_its_own_status(jobs, body, status):
    jobs.alone(jobs.script(body)).finish(status)


def test_a_worker_on_a_host_is_forked_into_that_host(lab, jobs):
    body = """
        import socket
        assert "fork_server" in sys.modules
        print(socket.gethostname(), socket.gethostbyname("box1"), os.readlink("/proc/self/ns/net"))
        train_cells(8, 1)
    """
    box = lab.box()
    job = lab.run(lab.cluster(), jobs.script(body)).finish()

    assert f"box1 127.0.1.1 {box.run('readlink', '/proc/self/ns/net')}" in job.out
    lab.assert_boxes_are_idle()
