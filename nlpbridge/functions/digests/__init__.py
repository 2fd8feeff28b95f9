"""Summaries of the program that a function runs, to compare with an earlier run or another machine's."""
