"""`qkconvert watch`: run any training command with a LogitWatch in each of its Trainers. Imports no torch."""
