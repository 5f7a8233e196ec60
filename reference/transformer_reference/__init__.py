"""The exact math of the Transformer, in float64 NumPy: one function for each equation.

Read `attention`, `layers`, `embeddings`, `model`, `training`, `decoding` and `bleu`, in that order.
`cells`, `alignment` and `recurrent` are the models that came before it. What followed is in
`modern`, `positions`, `blocks`, `latent`, `experts`, `sampling` and `optimising`.
"""
