"""Evaluates a program and its derivatives: native kernels, dense stages and plain autograd."""
