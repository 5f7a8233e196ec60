"""Measuring each kind of part, and comparing it with the reference."""
