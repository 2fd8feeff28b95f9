"""`Result.explain` and the printed forms of a result."""

import pickle
import xml.etree.ElementTree

import pytest
import torch

import nlpbridge as nb
from tests.api.problems import IPOPT, hs071, rosenbrock, squares


def flat(text):
    return " ".join(text.split())


def too_far_to_drive():
    """Five steps at a speed of at most 1 cannot reach 9. The cargo has nothing to do with it."""
    return nb.Problem(
        lambda v: squares(v["speed"]) + squares(v["cargo"] - 5),
        {"place": torch.zeros(6), "speed": torch.zeros(5), "cargo": [0, 0]},
        upper={"speed": 1, "cargo": 2},
        constraints={
            "start": nb.Constraint(lambda v: v["place"][0], equals=0),
            "motion": nb.Constraint(lambda v: v["place"].diff() - v["speed"], equals=0),
            "arrival": nb.Constraint(lambda v: v["place"][-1], lower=9),
            "weight": nb.Constraint(lambda v: v["cargo"].sum(), upper=3),
        },
    )


@pytest.mark.parametrize("solver", [IPOPT, "SLSQP"])
def test_an_infeasible_problem_names_the_whole_conflict_and_nothing_else(solver):
    result = too_far_to_drive().solve(solver)
    text = flat(result.explain())
    assert not result.success
    conflict = text[text.index("Near this point") : text.index("Relax")]
    for part in ("start", "motion[", "arrival", "the upper bound (1) of speed[0]"):
        assert part in conflict
    assert "cargo" not in conflict and "weight" not in conflict


@pytest.mark.ipopt
def test_the_worst_violation_comes_first_by_name_and_index():
    rows = {"demand": nb.Constraint(lambda x: x, lower=[[0, 2], [7, 0]])}
    text = flat(nb.Problem(squares, torch.zeros(2, 2), upper=1, constraints=rows).solve().explain())
    assert (
        "2 constraints of 4 violated, the worst first: demand[1, 0] >= 7, but it is 1 (off by 6) demand[0, 1]" in text
    )
    assert "the upper bound (1) of x[1, 0]" in text


@pytest.mark.ipopt
def test_a_limit_out_of_a_constraints_reach_is_said_to_be():
    result = nb.Problem(torch.sum, [1, 1], constraints={"ball": nb.Constraint(squares, upper=-1)}).solve()
    assert "ball is flat here" in flat(result.explain())


def test_a_violation_that_could_be_mended_is_not_called_a_conflict():
    text = hs071().solve("SLSQP", max_iter=1).explain()
    assert "ran out of iterations" in text and "sphere == 40" in text and "conflicts" not in text


def test_a_success_lists_the_limits_that_hold_it_and_the_time():
    result = hs071().solve("SLSQP")
    text = result.explain()
    assert "constraint product >= 25, multiplier -0.552" in text and "bound x[0] >= 1, multiplier -1.08" in text
    assert "x[1]" not in text
    assert "setup" in text and f"{result.timings['gradient'].calls} calls" in text
    assert repr(text) == str(text)


@pytest.mark.ipopt
def test_divergence_names_the_runaway_variable():
    result = nb.Problem(lambda v: v["a"] ** 2 - v["profit"] ** 3, {"a": 1, "profit": 1}, lower={"profit": 1}).solve()
    assert result.status is nb.Status.DIVERGED
    assert "The largest variables: profit =" in flat(result.explain())


@pytest.mark.parametrize("solver", [IPOPT, "trust-exact"])
def test_an_infinite_second_derivative_is_traced_to_its_variable(solver):
    result = nb.Problem(lambda v: (v["a"] - 2) ** 2 + v["b"].abs() ** 1.5, {"a": 1, "b": 0}).solve(solver)
    assert "second derivative with respect to b is not finite" in result.message
    assert "limited-memory" in result.explain()


def test_a_result_explains_itself_after_its_problem_is_gone_and_after_a_pickle():
    result = too_far_to_drive().solve("SLSQP")
    assert "conflicts with" in result.explain()
    assert "violated, the worst first" in pickle.loads(pickle.dumps(result)).explain()


def test_printing_is_short_whatever_the_size():
    many = {f"v{k}": torch.zeros(30, 30) for k in range(20)}
    text = str(nb.Problem(lambda v: 7 - sum(squares(x - 2) for x in v.values()), many, maximize=True).solve("L-BFGS-B"))
    assert text.startswith("SOLVED after") and "objective 7 " in flat(text) and "v0 [2, 2," in flat(text)
    assert len(text.splitlines()) <= 12 and "14 more variables" in text


def test_html_is_well_formed_and_escapes_names():
    result = nb.Problem(lambda v: rosenbrock(v["<b>&"]), {"<b>&": [-1.2, 1]}).solve("BFGS", max_iter=2)
    text = "".join(xml.etree.ElementTree.fromstring(result._repr_html_()).itertext())
    assert "ITERATION_LIMIT" in text and "<b>&" in text and "result.explain()" in text
