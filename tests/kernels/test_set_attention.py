import pytest

from omni_serve.kernels.set_attention import set_attention_kernel, set_attention_ref


@pytest.mark.parametrize("queries", [1, 3])
def test_the_kernel_matches_its_reference(backend, queries):
    def run(function, qkv):
        q, k, v = qkv.split([8, 2, 2], 2)
        return function(q[:queries], k, v)

    qkv = backend.noise(3, 4, 12, 128)
    backend.assert_close(run(set_attention_kernel, backend.cast(qkv)), run(set_attention_ref, qkv))
