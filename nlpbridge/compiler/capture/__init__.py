"""Records one of the user's functions as a graph, while it runs. `function.py` is the way in."""
