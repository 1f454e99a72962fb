"""Run windows of tokens through a model one decoder layer at a time, to fit it, check it or measure it."""
