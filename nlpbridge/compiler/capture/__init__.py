"""Runs the user's functions under observation: to record them, or to keep autograd honest."""
