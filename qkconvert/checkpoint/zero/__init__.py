"""DeepSpeed's checkpoints, read without DeepSpeed: which files there are, how they are cut, and what they hold."""
