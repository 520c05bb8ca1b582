import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("support", "simulator")

from support.jobs import Jobs  # noqa: E402
from support.lab import Lab, require_namespaces  # noqa: E402

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PACELINE_DIR", raising=False)
    monkeypatch.delenv("PACELINE_RESUME", raising=False)


@pytest.fixture
def jobs(tmp_path):
    jobs = Jobs(tmp_path)
    yield jobs
    jobs.close()


@pytest.fixture
def lab(jobs, tmp_path_factory):
    require_namespaces()
    lab = Lab(tmp_path_factory.mktemp("lab"), jobs)
    yield lab
    lab.close()
