"""The `opsd` commands, with one module for each. Start at `train.py`.

`parser.py` defines their flags. When a command runs, `opsd/cli.py` imports its module, and calls the function that has
the module's name. `eval_setup.py` is the start-up that `evaluate.py` and `probe.py` share. `check_splits.py`,
`probe_verdict.py` and `probe_divergences.py` are parts of the commands that they are named after.
"""
