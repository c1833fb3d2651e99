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
        version: [15, 16, 17, 18, 19]
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git make
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # the upgrade test builds the previous release
      - run: git config --global --add safe.directory '*'
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.version != 15 && matrix.version != 19
        with:
          init-shell: none
          generate-run-shell: false
      - name: Install 19, which conda-forge lacks, and to which 18 is upgraded
        if: matrix.version >= 18
        run: |
          test/tools/apt-install gnupg postgresql-common
          /usr/share/postgresql-common/pgdg/apt.postgresql.org.sh -y
          test/tools/apt-install postgresql-19 postgresql-server-dev-19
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
        target: [lint, sanitize, fuzz, test-targets]
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git make
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # the upgrade test builds the previous release
      - run: git config --global --add safe.directory '*'
      - run: make ${{ matrix.target }}

  packages:
    name: packages for Debian ${{ matrix.debian }}
    runs-on: ubuntu-latest
    container:
      image: debian:${{ matrix.debian }}
      options: --init
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        debian: [12, 13]
    env:
      PG_SUPPORTED_VERSIONS: pgdg
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git gnupg make postgresql-common
      - name: Add apt.postgresql.org, which has every version
        run: /usr/share/postgresql-common/pgdg/apt.postgresql.org.sh -y
      - uses: actions/checkout@v4
      - run: make deb
      - run: test/tools/apt-install "$PWD"/dist/*.deb
      - name: Test each installed package
        run: |
          while read -r version; do
            pg_virtualenv -v "$version" -o shared_preload_libraries=stream_ring \
              make installcheck PG_CONFIG="/usr/lib/postgresql/$version/bin/pg_config" </dev/null
          done <debian/pgversions
      - uses: actions/upload-artifact@v4
        with:
          name: debian-${{ matrix.debian }}
          path: dist/*.deb
          if-no-files-found: error

  docker:
    name: Docker image for PostgreSQL ${{ matrix.version }}
    runs-on: ubuntu-latest
    timeout-minutes: 15
    strategy:
      fail-fast: false
      matrix:
        version: [15, 16, 17, 18, 19]
    steps:
      - uses: actions/checkout@v4
      - run: docker build --build-arg POSTGRES=${{ matrix.version }} -t stream_ring .
      - run: docker run --detach --name server --env POSTGRES_HOST_AUTH_METHOD=trust stream_ring
      - run: timeout 60 sh -c 'until docker exec server pg_isready -h localhost; do sleep 1; done'
      - run: >
          docker exec server psql -U postgres -v ON_ERROR_STOP=1
          -c 'CREATE EXTENSION stream_ring' -c "SELECT stream_ring.create_stream('orders')"
