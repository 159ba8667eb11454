name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      # For the demo from the built wheel.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
          cache: pip
      - run: bash .ci/run
