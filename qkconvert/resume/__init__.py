"""A training run's optimizer, schedule and counters, carried over to the converted model."""
