"""Python as a tool, in the confinement of the `code` grader. Settings: python_tool.yaml."""

import opsd

MOST_CHARACTERS = 1000  # an observation that passes rollout.max_new_tokens would end the episode


def python(code: str) -> str:
    """Run a Python program, and return what it prints. Each program starts afresh.

    Args:
        code: The whole program.
    """
    outcome = opsd.run_python(code, cpu_seconds=5)
    if outcome.timed_out:
        raise TimeoutError("The program took too long.")
    if outcome.status:
        raise RuntimeError(outcome.stderr[-MOST_CHARACTERS:].strip() or f"It ended with status {outcome.status}.")
    if len(outcome.stdout) > MOST_CHARACTERS:
        return f"{outcome.stdout[:MOST_CHARACTERS]}\n[The rest is left out.]"
    return outcome.stdout or "The program printed nothing."
