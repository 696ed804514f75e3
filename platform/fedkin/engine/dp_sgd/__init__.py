"""DP-SGD: Poisson batches, each person's gradient clipped as a whole, and noise on their sum.

A person is a row, unless `split.by` groups the rows. The oracle takes people one at a time, so no model can mix them.
The quick way makes one pass for the batch, and works each row's share out from each layer's input and its output's
gradient. It serves only a model whose traced pass keeps rows apart whatever they hold, and that matches the oracle.
"""
