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
