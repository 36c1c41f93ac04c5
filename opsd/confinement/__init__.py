"""Running untrusted Python programs, such as a model's, confined by the Linux kernel.

Start at `Sandbox` in `sandbox.py`, or at `run_python` in `one_program.py`, which is the public entry point.
`program.py` defines what goes in and what comes out. This package imports no torch.

A sandbox hands each program to a supervisor process (`supervisor.py`), which starts it under three restrictions:
Landlock rules on files (`files.py`), a seccomp filter on system calls (`system_calls.py`), and a budget of time
(`time_budget.py`).
"""

from opsd.confinement.one_program import run_python
from opsd.confinement.program import Outcome, Program, SandboxError
from opsd.confinement.sandbox import Sandbox
