# Every key of format version 1.
format_version: 1
tokens: 1024
seq_len: 64
generated_share: 0.25
attention_share: 0.5
batch_windows: 2
micro_batch_windows: 2
learning_rate: 5e-3
rank: 4
gradient_checkpointing: true
evaluations: 1
save_every: 4
seed: 7
