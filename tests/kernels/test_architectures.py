import os
import subprocess
import sys

import pytest

from tests.support.server import ROOT


@pytest.mark.parametrize("architecture", [80, 89, 90], ids=["ampere", "ada", "hopper"])
def test_every_kernel_compiles_and_fits_in_shared_memory(architecture):
    command = [sys.executable, "-m", "tests.kernels.compile_offline", str(architecture)]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert len(set(result.stdout.split())) == 34
