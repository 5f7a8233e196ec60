"""Working out how to build and call code that has no adapter: hints propose, probes reject."""
