"""From parallel text to a run folder."""
