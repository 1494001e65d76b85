import os
from pathlib import Path

import pytest
from hypothesis import settings

from omni_serve.pipeline.placement import gpu_count

if not gpu_count():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is first imported.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("OMNI_SERVE_REFERENCE_DATA")
    if not folder:
        pytest.skip("needs the published configs and tensor listings: set OMNI_SERVE_REFERENCE_DATA")
    return Path(folder) / "models/qwen3-tts"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A seeded tiny checkpoint for each Qwen3-TTS task."""
    from tests.support.checkpoints import VARIANTS, write_tiny

    return {task: write_tiny(tmp_path_factory.mktemp(task), task) for task in VARIANTS}


@pytest.fixture(scope="session")
def default_server(tmp_path_factory):
    """Bare `omni-serve` on a machine without a GPU."""
    from tests.support.server import Server

    with Server(tmp_path_factory.mktemp("default"), environment={"CUDA_VISIBLE_DEVICES": ""}) as server:
        yield server.wait_until_ready()
