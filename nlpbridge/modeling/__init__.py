"""The user's variables, params and constraints: checked, named and laid out as flat vectors."""
