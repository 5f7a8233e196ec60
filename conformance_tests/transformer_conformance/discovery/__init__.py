"""Finding the definitions in a target, and loading them without running its script."""
