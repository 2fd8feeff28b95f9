"""The derivatives of a program's elements, joined by a sparse chain rule that gives the exact patterns."""
