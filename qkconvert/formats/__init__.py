"""How weights and training state lie in files. Each format is read and written here, and nowhere else."""
