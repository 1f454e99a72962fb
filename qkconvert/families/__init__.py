"""All that differs between models."""
