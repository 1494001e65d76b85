import pytest
import torch
import torch.nn.functional as F

from omni_serve.kernels.varlen_attention import varlen_attention


@pytest.mark.parametrize("cu_seqlens", [[0, 200, 201, 201, 290, 290], [0, 1, 1]])
def test_a_token_sees_its_own_sequence_and_no_other(backend, cu_seqlens):
    tokens = cu_seqlens[-1]
    qkv = backend.noise(tokens + 3, 8, 128)
    qkv[tokens:] = torch.nan
    bounds = torch.tensor(cu_seqlens, dtype=torch.int32, device=backend.device)
    result = varlen_attention(*backend.cast(qkv).split([4, 2, 2], 1), bounds, int(bounds.diff().max()))

    sequence = torch.repeat_interleave(bounds.diff().long())
    q, k, v = qkv[:tokens].transpose(0, 1).split([4, 2, 2])
    expected = F.scaled_dot_product_attention(q, k, v, sequence[:, None] == sequence, enable_gqa=True)
    # FlashAttention rounds the softmax's weights to bfloat16, so its error scales with the values, which are about 1.
    tolerance = 2**-7 if backend.dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close(result[:tokens].float(), expected.transpose(0, 1), rtol=tolerance, atol=tolerance)
