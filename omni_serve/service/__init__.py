"""A served model, apart from any protocol: the HTTP routes and the Python API both use it."""
