"""Rows, images, their order, and the built-in chart task."""
