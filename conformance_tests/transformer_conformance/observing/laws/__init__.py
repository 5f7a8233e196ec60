"""What every sound model obeys, checked by calling the whole model as its user does."""
