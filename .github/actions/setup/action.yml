name: setup
description: Python, with pip's downloads and the judges' weights kept between runs

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: "3.11"
        cache: pip
        cache-dependency-path: pyproject.toml
    # Only downloads are kept. A run's own store is not, so that every result is made afresh.
    - uses: actions/cache@v4
      with:
        path: |
          ~/.cache/huggingface/hub
          ~/.cache/torch/hub
        key: models-${{ github.workflow }}-${{ hashFiles('benchmark/judges/*.py', 'tests/judges/*.py') }}
        restore-keys: models-
