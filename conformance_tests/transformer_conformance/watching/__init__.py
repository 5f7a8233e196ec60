"""`tspec watch`: what a script really does with its model, recorded and judged."""
