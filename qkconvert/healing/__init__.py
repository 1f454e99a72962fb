"""Healing: train LoRA and the norms' gains towards the source. healer.py runs it from start to end."""
