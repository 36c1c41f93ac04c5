"""Running Python programs that nobody has read, confined by the kernel. It imports no torch."""

from opsd.confinement.one_program import run_python
from opsd.confinement.program import Outcome, Program, SandboxError
from opsd.confinement.sandbox import Sandbox
