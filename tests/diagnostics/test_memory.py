"""`Problem.memory_report` points at an unrolled loop."""

import torch

import nlpbridge as nb


def report_for(passes):
    cost = torch.linspace(0, 1, 900, dtype=torch.float64).reshape(30, 30)

    def unrolled(x):
        potential = x.square()
        for _ in range(passes):
            potential = -(potential - cost).logsumexp(dim=1)
        return potential.sum()

    return nb.Problem(unrolled, torch.ones(30)).memory_report()


def test_the_loops_line_comes_first_and_grows_with_the_passes():
    short, long = report_for(2), report_for(20)
    sizes = list(long.lines.values())
    assert sizes == sorted(sizes, reverse=True) and long.total == sum(sizes)
    assert sizes[0] >= 20 * 900 * 8 and 8 * short.total < long.total < 12 * short.total
    first_entry = str(long).splitlines()[1:3]
    assert "test_memory.py" in first_entry[0] and "logsumexp" in first_entry[1]
