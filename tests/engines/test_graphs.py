import numpy as np
import pytest
import torch
import triton

from omni_serve.engines.graphs import CudaGraphRunner, Download
from omni_serve.kernels.linear import Linear


def test_bfloat16_is_downloaded_as_float32():
    result = Download(torch.tensor([1.5, -(2.0**100)], dtype=torch.bfloat16)).result()
    assert result.dtype == np.float32
    assert result.tolist() == [1.5, -(2.0**100)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_function_that_runs_several_times_updates_copies_of_its_arguments(device):
    def add_and_count(sums, counts):
        return sums.add_(counts.add_(1))

    runner = CudaGraphRunner(add_and_count, [torch.tensor(0, device=device)] * 2, 4)
    sums, counts = torch.tensor([0, 100, 200], device=device), np.array([0, 1, 2])
    for _ in range(2):
        assert runner(sums, counts, times=3).tolist() == [6, 109, 212]


@pytest.mark.gpu
def test_graphs_give_the_functions_results_and_compiling_runs_nothing():
    torch.manual_seed(0)
    layer = Linear(torch.randn(384, 1536, device="cuda", dtype=torch.bfloat16), norm_eps=1e-6)
    table = torch.randn(100, 1536, device="cuda", dtype=torch.bfloat16)
    calls = torch.zeros((), device="cuda")

    def function(ids):
        calls.add_(1)
        return layer(table[ids])

    compiled = []
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_post_compile_hook = lambda **details: compiled.append(details["is_manual_warmup"])
        runner = CudaGraphRunner(function, [torch.tensor(0, device="cuda")], 16)
    assert compiled == [True] * 3  # For 1, 2 and up to 16 rows, and none was left to a launch.
    assert calls.item() == 5  # One replay for each of the sizes 1, 2, 4, 8 and 16.
    for rows in (1, 2, 4, 8, 16):
        ids = np.arange(rows) * 3
        assert torch.equal(runner(ids), function(torch.from_numpy(ids).cuda()))
