import pytest
import torch

from omni_serve.layers.weights import Weights

MIB = 2**20


@pytest.mark.gpu
@pytest.mark.parametrize("is_folded", [False, True])
def test_a_weight_does_not_pin_the_block_of_a_larger_temporary(is_folded):
    stored = torch.zeros(6 * MIB, dtype=torch.bfloat16)
    weights = Weights("test", {"weight": (len(stored),)}, lambda _: stored, torch.device("cuda"), torch.bfloat16)
    folded = weights.take_float32("weight", len(stored))
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")
    weight = weights.cast(folded) if is_folded else weights.take("weight", len(stored))
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - reserved <= weight.nbytes
