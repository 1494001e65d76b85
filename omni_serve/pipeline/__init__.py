"""Stages, the processes that hold them, and what passes between them."""
