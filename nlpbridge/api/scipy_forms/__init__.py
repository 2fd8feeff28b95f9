"""The parts of `minimize`: reading SciPy's and cyipopt's forms, reusing what is compiled, and reporting."""
