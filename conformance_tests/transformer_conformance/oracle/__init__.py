"""What the reference says a case's outputs and gradients are, and how far off they may be."""
