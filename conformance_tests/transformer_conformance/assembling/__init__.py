"""From a bare PyTorch definition to a live model and one call of it, for `observing` to judge.

Only the outermost model is guessed at. `building` makes it from its author's values, which `stated`
reads and `scale` makes small. `calling` and `masks` find its arguments. `assembly` joins these for
one definition, and `models` chooses the definitions.
"""
