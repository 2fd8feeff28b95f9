"""Hock-Schittkowski problem 71 with each kind of solver, then a real power grid with IPOPT or else our own solver."""

import power_flow

import nlpbridge as nb

GRID = "case2000_goc"


def main():
    problem = nb.Problem(
        lambda x: x[0] * x[3] * x[:3].sum() + x[2],
        x0=[1, 5, 5, 1],
        lower=1,
        upper=5,
        constraints={
            "product": nb.Constraint(lambda x: x.prod(), lower=25),
            "sphere": nb.Constraint(lambda x: x.square().sum(), equals=40),
        },
    )
    print("HS071: 4 variables, 2 constraints, published optimum 17.0140173")
    for solver in ["ipopt", "nlpbridge", "uno", "SLSQP", "trust-constr"]:
        try:
            result = problem.solve(solver)
        except nb.SolverError as error:
            print(f"  {solver:<13}not installed. {error}")
            continue
        print(f"  {solver:<13}{result.status.name} in {result.nit:>2} iterations: {result.fun:.7f}", end="")
        print(f" at {result.x.numpy().round(4)}")

    print()
    power_flow.main(GRID)


if __name__ == "__main__":
    main()
