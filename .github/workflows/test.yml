name: test

on:
  push:
  pull_request:

permissions:
  contents: read

env:
  WORK: /tmp/stream_ring

jobs:
  suite:
    name: PostgreSQL ${{ matrix.version }}
    runs-on: ubuntu-latest
    container:
      image: debian:12
      options: --init
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        version: [15, 16, 17, 18]
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git make
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.version != 15
        with:
          init-shell: none
          generate-run-shell: false
      - run: make test-all VERSIONS=${{ matrix.version }}
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: logs-${{ matrix.version }}
          path: |
            ${{ env.WORK }}/*/run/*.log
            ${{ env.WORK }}/*/run/*/regression.diffs
            ${{ env.WORK }}/*/run/tmp_check/log

  checks:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-latest
    container:
      image: debian:12
      options: --init
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [lint, sanitize, fuzz, test-package]
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git make
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory '*'
      - run: make ${{ matrix.target }}
