"""The native routines that take the steps and differentiate them. `stepping.py` is the way in."""
