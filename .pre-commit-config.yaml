# The checks of `make lint`, with the tools that it installs in .venv.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^mxtune/.*\.py$
        pass_filenames: false
      - id: layers
        name: import-linter
        entry: .venv/bin/lint-imports --no-logo
        language: system
        files: ^mxtune/.*\.py$
        pass_filenames: false
