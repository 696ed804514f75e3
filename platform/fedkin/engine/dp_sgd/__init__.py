"""DP-SGD: Poisson batches, each person's gradient clipped as a whole, and noise on their sum.

A person is a row, unless `split.by` groups the rows. The oracle takes people one at a time, so no
model can mix them. The batched way makes one pass for the whole batch, and works each row's
gradient out from each layer's input and the gradient at its output. It serves only a model whose
traced pass keeps rows apart whatever they hold, and that matches the oracle.

Both serve one client at a time. `stacked/private` serves many at once, and is tried first.
"""
