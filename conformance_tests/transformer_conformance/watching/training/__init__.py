"""The checks of batches, masks, the loss and the update."""
