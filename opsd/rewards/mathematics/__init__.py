"""The `math` check, which decides whether a reply's final answer is mathematically equal to the gold answer.

Start at `checker.py`, which finds both answers and sends them to a worker process. Only that worker imports the other
modules, which need SymPy. From the whole answer down to a single value, they are:

- `comparison.py` compares two answers part by part, and `parts.py` splits an answer into those parts.
- `formulas.py` compares two formulas, which `parsing.py` turns from LaTeX into SymPy objects.
- `values.py` compares two expressions numerically, at the points at which `evaluation.py` evaluates them.
- `nesting.py` finds what stands outside a formula's brackets.
"""

from opsd.rewards.mathematics.checker import MathChecker
