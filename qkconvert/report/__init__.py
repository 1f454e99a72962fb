"""What the verbs return, and how it is shown and stored. Nothing here imports torch."""
