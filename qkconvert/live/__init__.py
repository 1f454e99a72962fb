"""A loaded model: its checks, the swap of its class, its optimizers and its replicas."""
