"""What the verbs return, and its stored form. Nothing here imports torch."""
