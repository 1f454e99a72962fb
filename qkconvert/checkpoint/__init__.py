"""Find a checkpoint, check it and read it lazily. Nothing here writes to one."""
