# The checks of .ci/run, without its tests. They run from .venv, so that their versions are those of requirements.txt.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --check
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        types: [python]
        pass_filenames: false
      - id: lint-imports
        name: import layers
        entry: .venv/bin/lint-imports --no-cache
        language: system
        files: ^(opsd/|pyproject\.toml$)
        pass_filenames: false
      - id: hadolint
        name: hadolint
        entry: .venv/bin/hadolint
        language: system
        files: ^Dockerfile$
      - id: shellcheck
        name: shellcheck
        entry: .venv/bin/shellcheck
        language: system
        types: [shell]
