# Enough repeats for a speed gate to see small changes.
rounds: 2
repeats: 10
