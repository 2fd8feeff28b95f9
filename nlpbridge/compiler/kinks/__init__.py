"""Proves which kinks may be replaced by variables of their own, and replaces them."""
