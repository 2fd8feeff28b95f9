"""Matrix-free curvature of a network's loss, as SciPy linear operators over its trainable parameters."""

from nlpbridge.curvature.matrices import fisher, gauss_newton, hessian, jacobian

__all__ = ["fisher", "gauss_newton", "hessian", "jacobian"]
