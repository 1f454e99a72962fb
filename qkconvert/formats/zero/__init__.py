"""DeepSpeed's checkpoints, written again so that the run's launch command and JSON stay as they are."""
