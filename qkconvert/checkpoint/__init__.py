"""Find a checkpoint, check it, read it lazily, translate its config and write a new one atomically."""
