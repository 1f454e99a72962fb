"""What went wrong in a run, and which checkpoint to go back to. `inspect` and `rescue` share it."""
