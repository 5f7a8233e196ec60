"""Today's parts, where they stand alone: recognised and bound by the same probes."""
