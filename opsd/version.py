"""The version of opsd, which the package and each checkpoint record."""

VERSION = "0.3.0"
