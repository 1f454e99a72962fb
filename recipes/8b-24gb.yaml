# An 8B model on one GPU with 24 GB. Its frozen bf16 weights and the source's q and k take about 17.5 GB.
# Has been run: only shortened, on a tiny model on a CPU. The memory is worked out, not measured.
format_version: 1
tokens: 4194304
seq_len: 2048
generated_share: 0.5  # the built-in text is far shorter than this run; --data is better still
batch_windows: 2
micro_batch_windows: 1
gradient_checkpointing: true
evaluations: 4
save_every: 64
