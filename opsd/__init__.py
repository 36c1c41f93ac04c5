"""On-policy self-distillation for vision-language models.

The supported interface is the command line, its settings and its output files. The modules are internal.
"""

__all__: list[str] = []
