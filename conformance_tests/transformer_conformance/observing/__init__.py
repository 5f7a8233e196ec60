"""Judging a live PyTorch model from one real call, by its values and never by its names.

`tracing` records the call and cuts it into stretches that can be run again on any values. `parts`
measures each stretch and compares it with the reference. `laws` calls the whole model.
"""
