"""The engine for networks that are not autoregressive."""
