# A few minutes on a CPU, for a model of up to about half a billion parameters. About a quarter as long as the default.
# Has been run: yes, on SmolLM2-135M with 2 cores.
format_version: 1
tokens: 24576
seq_len: 256
