name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The newest is for scripts/test-install. The last one is the default.
          python-version: |
            3.14
            3.11
      - uses: mamba-org/setup-micromamba@v2 # for ONNX Runtime's and DLPack's headers
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/uv
            ~/.cache/pip
          key: packages-${{ hashFiles('pyproject.toml', 'constraints.txt') }}
      - uses: actions/cache@v4
        with:
          path: |
            .cache/models
            ~/.cache/huggingface
          key: models-${{ hashFiles('models/*.py', 'constraints.txt') }}
      - run: .ci/run
        env:
          STRICT_PYTHONS: "1"
