"""The parts of a problem that PyTorch evaluates: dense stages and the eager engine."""
