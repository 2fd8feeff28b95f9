"""Runs the user's functions without recording them: for values, derivatives, digests and checks. See `user.py`."""
