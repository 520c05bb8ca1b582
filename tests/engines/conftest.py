import pytest

from support.lab import Lab, require_namespaces


@pytest.fixture
def lab(jobs, tmp_path_factory):
    require_namespaces()
    lab = Lab(tmp_path_factory.mktemp("lab"), jobs)
    yield lab
    lab.close()
