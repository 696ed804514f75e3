name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  checks:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm  # Debian, which packages Fashion-MNIST and Chromium
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/run
  quick-tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15, windows-2025]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      PYTHONUTF8: "1"  # The tests read and write their own files as UTF-8.
    steps:
      - run: git config --global core.autocrlf false  # Stored samples are checked by their hashes.
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --quiet -c constraints.txt -e ".[dev]"
      - run: python -m pytest -n 2 --dist worksteal -m "not full"
