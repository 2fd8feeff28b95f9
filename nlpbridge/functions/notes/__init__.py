"""Notes of all that a function can reach, which spare running it to see whether it has changed."""
