"""A training run's optimiser, schedule and counters, carried over to the converted model."""
