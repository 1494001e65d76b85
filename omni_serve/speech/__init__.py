"""A speech request, and what a model's adapter does with one."""
