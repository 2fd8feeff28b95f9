"""A PyTorch device named "gpu", in host memory. `pytest --fake-gpu -m cuda` runs the tests for a GPU on it."""
