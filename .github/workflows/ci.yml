name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", command: .ci/run }
          - { python: "3.10", command: .ci/matrix oldest, ffmpeg: true }
          - { python: "3.12", command: .ci/matrix newest, ffmpeg: true }
          - { python: "3.11", command: .ci/matrix bare }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - if: matrix.ffmpeg
        run: sudo apt-get update -qq && sudo apt-get install -y -qq ffmpeg
      - run: ${{ matrix.command }}
        env:
          PIP_NO_CACHE_DIR: "1"

  kernels:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, command: .ci/kernels sanitizers }
          - { os: ubuntu-latest, command: .ci/kernels fuzz }
          - { os: ubuntu-24.04-arm, command: .venv/bin/python -m pytest tests/kernels }
          - { os: macos-latest, command: .venv/bin/python -m pytest tests/kernels }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m venv --upgrade-deps .venv
      - run: .venv/bin/pip install --no-cache-dir -c .ci/current.txt -e '.[test-core,transformers]'
      - run: ${{ matrix.command }}

  wheels:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 15
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install 'cibuildwheel>=3,<4' build
      - run: cibuildwheel --output-dir dist
      - if: matrix.os == 'ubuntu-latest'
        run: python -m build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.os }}
          path: dist
