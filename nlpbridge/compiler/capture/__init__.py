"""Runs the user's functions under observation: to record them as a graph, or to check that autograd misses nothing."""
