"""Healing: train LoRA and the norms' gains towards the source's next-token distribution."""
