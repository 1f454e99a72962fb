"""Watch a user's own training run: its attention logits, and the traps of training a converted model."""
