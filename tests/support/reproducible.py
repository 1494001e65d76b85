"""Runs a function with MKL's reproducible arithmetic.

MKL chooses its FFT and its logarithm by the processor. A log-mel magnifies their rounding, so that torchaudio's own
features differ between AMD and Intel by more than the tests allow.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch


def on_any_processor(function, *arguments):
    """In a process of its own, because MKL reads the setting once, and it makes matrix products slow."""
    context = multiprocessing.get_context("spawn")
    with patch.dict(os.environ, MKL_CBWR="COMPATIBLE"), ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()
