"""Which solver runs, on which form of the problem, and what follows a failure."""
