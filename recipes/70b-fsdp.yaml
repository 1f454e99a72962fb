# A 70B model sharded over 8 GPUs with 80 GB each. Launch it with accelerate/fsdp.yaml, which lies beside this file:
#   accelerate launch --config_file fsdp.yaml -m qkconvert heal ./patched --out ./healed --recipe 70b-fsdp
# Has been run: only shortened, on a tiny model on a CPU.
format_version: 1
tokens: 16777216
seq_len: 2048
generated_share: 0.125  # every generated token gathers every layer, so --data is much quicker
batch_windows: 8  # a multiple of the number of GPUs
micro_batch_windows: 1
gradient_checkpointing: true
evaluations: 4
save_every: 64
