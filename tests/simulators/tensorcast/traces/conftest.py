import pytest
from simulated import Planner


@pytest.fixture
def planner(tmp_path):
    return Planner(tmp_path)
