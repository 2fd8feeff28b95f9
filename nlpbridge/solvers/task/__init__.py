"""What a solver gets and gives: the task, its settings, and transforms of it."""
