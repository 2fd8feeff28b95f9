"""Lets an `Interpolant` tell whoever watches PyTorch's calls that its result does not jump from cell to cell."""


class _Side(str):
    __slots__ = ()


# For `torch.searchsorted(..., side=SEAMLESS)`, to which it means "right". A mode knows it by its identity.
SEAMLESS = _Side("right")
