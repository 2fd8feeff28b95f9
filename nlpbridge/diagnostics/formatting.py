"""Small pieces of text that the reports share."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

import numpy as np

from nlpbridge.modeling.layout import Block, Layout
from nlpbridge.nlp import Indices

WIDTH = 100
_MOST_ENTRIES = 4


def listed(layout: Layout, positions: Indices) -> str:
    """The names of the first few of these flat positions, and how many more there are."""
    names = ", ".join(layout.entry(int(position)) for position in positions[:_MOST_ENTRIES])
    return names + (f" and {len(positions) - _MOST_ENTRIES:,} more" if len(positions) > _MOST_ENTRIES else "")


def by_block(layout: Layout, positions: Indices) -> Iterator[tuple[Block, Indices]]:
    """Sorted flat positions, split by the variable or constraint that they lie in."""
    pieces = np.split(positions, np.searchsorted(positions, [block.stop for block in layout]))
    return ((block, piece) for block, piece in zip(layout, pieces[:-1], strict=True) if piece.size)


def wrapped(text: str, first: str = "", later: str = "") -> str:
    """A paragraph, with paths and names left whole."""
    return textwrap.fill(
        text, WIDTH, initial_indent=first, subsequent_indent=later, break_long_words=False, break_on_hyphens=False
    )


def duration(seconds: float) -> str:
    """Such as "1.25 s" or "340 ms"."""
    if seconds >= 1:
        return f"{seconds:.2f} s" if seconds < 100 else f"{seconds:,.0f} s"
    return f"{seconds * 1e3:.0f} ms" if seconds >= 0.01 else f"{seconds * 1e3:.2f} ms"


class Text(str):
    """A string that a prompt or a notebook shows as it prints, without quotes and escapes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)
