"""Dense stages: regions of a graph run as PyTorch operations on whole tensors, on any device."""
