"""One module for each thing that qkconvert does."""
