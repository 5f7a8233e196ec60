"""Judging a port from the arrays that it writes: test vectors, and real weights layer by layer."""
