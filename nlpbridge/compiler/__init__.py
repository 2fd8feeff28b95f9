"""From the user's functions to their values, derivatives and patterns. `pipeline.py` lists the passes."""
