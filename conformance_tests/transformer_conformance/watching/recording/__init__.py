"""Following a running script, without changing what it computes."""
