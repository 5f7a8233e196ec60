"""A whole run: loading the target, examining its components, and the worker processes."""
