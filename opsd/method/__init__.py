"""A run's method: its objectives, token weights and contexts, loaded and tried. Start at `loading.py`."""

from opsd.method.loading import Method, load_method, views_of_own_teachers
