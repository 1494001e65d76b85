"""Engines run a stage: `vllm` for autoregressive networks, `batch` for the rest."""
