"""Training and translation beside their peers. docs/speed.md has the method."""
