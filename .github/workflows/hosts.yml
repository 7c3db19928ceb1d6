name: Hosts

# The frameworks' own dependencies move without any commit of ours.
on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  hosts:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # One environment of about 7 GB on each runner, with what is laid over it.
        include:
          - { python: "3.11", hosts: swift swift-3.7 unsloth }
          - { python: "3.11", hosts: llamafactory llamafactory-0.9.2 verl }
          - { python: "3.11", hosts: trl }
          - { python: "3.12", hosts: lerobot lerobot-train lerobot-0.4 }
          - { python: "3.11", hosts: lmms-eval }
          - { python: "3.11", hosts: vllm }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq ffmpeg
      - run: .ci/hosts ${{ matrix.hosts }}
