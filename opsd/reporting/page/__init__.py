"""The self-contained HTML pages of `opsd report` and `opsd compare`, built from the files in run folders.

Start at `report.py` or `comparison.py`, which gather a page's values. `curves.py` and `gain_and_drift.py` lay out the
SVG charts, and `render.py` fills in the Jinja templates. `samples.js` shows the samples in the browser.
"""
