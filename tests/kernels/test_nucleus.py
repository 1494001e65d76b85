import pytest
import torch

from omni_serve.kernels.nucleus import sample_nucleus_kernel
from omni_serve.layers.sampling import sample_nucleus_ref

SETTINGS = [(0, 30, 0.8), (0.8, 30, 0.8), (0.8, 1, 1), (1.5, 128, 1), (1, 25, 0.01), (0.5, 20, 0.6), (2, 5, 0.9)]


@pytest.mark.parametrize(("size", "top_p_first"), [(50, True), (4097, True), (6761, False)])
def test_the_kernel_draws_what_its_reference_draws(backend, size, top_p_first):
    uniforms = torch.linspace(0.02, 0.98, 16 if backend.device == "cuda" else 2).tolist()
    params = torch.tensor([[0, *setting, uniform] for setting in SETTINGS for uniform in uniforms])[:, 1:]
    # In float32, which leaves no ties, because the reference ranks those in any order.
    logits = 3 * torch.randn(len(params), size + 3, generator=torch.Generator().manual_seed(0))
    logits[:, 5::7] = -torch.inf
    drawn = sample_nucleus_kernel(logits.to(backend.device)[:, :size], params.to(backend.device), top_p_first)
    assert drawn.tolist() == sample_nucleus_ref(logits[:, :size], params, top_p_first).tolist()


@pytest.mark.filterwarnings("ignore:invalid value")  # From the interpreter, for infinity less infinity.
def test_ties_rank_in_order_and_broken_logits_spoil_only_their_own_row(backend):
    logits = backend.noise(5, 64)
    logits[0, 3], logits[1, 9], logits[2] = torch.nan, torch.inf, -torch.inf
    logits[3:, 7] = logits[3:, 40] = 100
    params = torch.tensor([[1, 30, 1, uniform] for uniform in (0.5, 0.5, 0.5, 0.4, 0.6)], device=backend.device)
    assert sample_nucleus_kernel(backend.cast(logits), params, True).tolist() == [-1, -1, -1, 7, 40]
