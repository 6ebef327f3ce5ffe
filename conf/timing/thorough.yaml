# Enough repeats and starts for a speed gate to see small changes.
rounds: 2
repeats: 12
starts: 3
