"""Naming the variants that an implementation takes, and the faults behind a wrong result."""
