"""The computation behind `opsd compare`, which sets runs side by side.

In order: `results.py` reads one evaluation from each run or predictions file. `pools.py` pools the results that differ
only in seed, as `settings.py` decides, and pairs their questions. `table.py` builds the table, `notes.py` the caveats
below it, and `changes.py` the lists of questions whose verdict changed.

A "figure" is one held-out measurement: accuracy, `mean@k`, divergence or drift. The first pool is the baseline from
which all differences are taken.
"""
