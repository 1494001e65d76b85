"""Our log-mel features against transformers'."""

import numpy as np
import pytest
from transformers import WhisperFeatureExtractor

from omni_serve.engines.llm.whisper_features import log_mel


@pytest.mark.parametrize(("bins", "length"), [(80, 1), (80, 16_000), (128, 41_121), (128, 479_990), (128, 500_000)])
def test_the_features_are_those_of_transformers(bins, length):
    noise = np.random.default_rng(length).standard_normal(length)
    samples = (0.01 * noise + 0.3 * np.sin(np.arange(length) ** 1.2 / 50)).astype(np.float32)
    extractor = WhisperFeatureExtractor(feature_size=bins)
    (expected,) = extractor(samples, sampling_rate=16_000).input_features
    np.testing.assert_allclose(log_mel(samples, extractor), expected, atol=1e-5)
