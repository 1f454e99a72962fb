# The other keys are left to the defaults of format version 1.
format_version: 1
tokens: 512
seq_len: 64
rank: 4
save_every: 4
