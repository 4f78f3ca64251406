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
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 150
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v5
      - id: newest
        uses: actions/setup-python@v6
        with:
          python-version: "3.14"
          update-environment: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run
        env:
          NEWEST_PYTHON: ${{ steps.newest.outputs.python-path }}
      - uses: actions/upload-artifact@v4
        with:
          name: site
          path: site
