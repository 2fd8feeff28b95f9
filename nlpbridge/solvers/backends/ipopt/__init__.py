"""IPOPT, through its C interface where that can be reached, and through cyipopt otherwise."""
