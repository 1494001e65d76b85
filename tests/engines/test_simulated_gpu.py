"""The simulated GPU of other tests has the rules of a real one."""

from contextlib import nullcontext

import pytest
import torch

from tests.support.simulated_gpu import simulated_gpu

pytestmark = pytest.mark.engine


@pytest.fixture(params=[simulated_gpu, pytest.param(nullcontext, marks=pytest.mark.gpu)], ids=["simulated", "real"])
def gpu(request):
    return request.param


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(2),
        lambda x: torch.cat([x[1:], x.cpu()]),
        lambda x: torch.nn.Linear(2, 2)(x.half().float()),
        lambda x: torch.ones(2)[x.long()],
        lambda x: x.new_ones(2).numpy(),
        lambda x: torch.randn(2, generator=torch.Generator(), device=x.device),
    ],
)
def test_a_tensor_on_the_wrong_device_is_refused(gpu, fault):
    fault(torch.ones(2))
    with gpu(), pytest.raises((RuntimeError, TypeError), match=r"GPU|device"):
        fault(torch.ones(2, device="cuda"))


def test_a_graph_replays_on_its_own_tensors_and_with_the_numbers_of_its_capture(gpu):
    with gpu():
        x, scale, graph = torch.ones(2, device="cuda"), 2, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = (x * scale)[1:].add_(1)
        x.fill_(5)
        x, scale = torch.zeros(2, device="cuda"), 3
        graph.replay()
        assert y.tolist() == [11]


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x * float(x[0]),
        lambda x: x[x > 0],
        lambda x: x + x.new_tensor([1, 2]),
        lambda x: x.copy_(torch.ones(2)),
        lambda x: x.cpu(),
    ],
)
def test_a_graph_cannot_use_the_host(fault):
    """A real GPU is left out, because a failed capture spoils later ones in its process."""
    with simulated_gpu():
        x = torch.ones(2, device="cuda")
        fault(x)
        with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="cannot capture"):
            fault(x)
