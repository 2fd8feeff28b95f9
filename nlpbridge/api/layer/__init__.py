"""Layer: a solve as a PyTorch module."""
