"""LLVM loops over the elements of a set."""
