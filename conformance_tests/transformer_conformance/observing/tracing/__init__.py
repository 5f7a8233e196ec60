"""One call as a graph of operations, cut into stretches that can be run on other values."""
