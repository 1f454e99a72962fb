"""Tensors in, tensors out: new q and k weights, and gains, under which a normed layer attends as it did.

Shapes: T tokens, D inputs, H heads, K key heads, d head size, P RoPE pairs. Pair p is channels p and p + d/2.
A bias is the last column of its weight, and the inputs then end with a constant 1.
"""

# Raise this whenever the same source, text and options give other tensors. Records and staged jobs hold it.
FIT_VERSION = 4
