"""The engine for autoregressive networks, and the only package that imports vLLM."""
