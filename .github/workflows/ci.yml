name: CI

on:
  pull_request:
  push:
    branches: [main]
  schedule:
    - cron: "43 2 * * *"

permissions:
  contents: read

concurrency:
  group: ci-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

env:
  UV_NO_CACHE: "1" # Or the disk holds vLLM and its CUDA libraries twice.

jobs:
  test:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - name: Make room for vLLM
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL

      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      - uses: actions/setup-go@v6 # .ci/run builds actionlint with it.
        with:
          go-version: stable
          cache: false

      - run: .ci/run

  # A scheduled run is a night. Any other is a trial, which is judged against the nights and never stored.
  night:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - name: Make room for vLLM
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL

      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      - name: Fetch the earlier nights
        uses: actions/cache/restore@v5
        with:
          path: runs/nightly
          key: nights-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: nights-

      - name: Run the night
        env:
          FLAGS: ${{ github.event_name != 'schedule' && '--trial' || '' }}
        run: make nightly ARGS="experiment=nightly-cpu $FLAGS"

      - name: Publish the outcome
        if: always()
        run: python3 -m harness.nightly.notice reports/nightly

      - name: Upload the report
        if: always()
        uses: actions/upload-artifact@v6
        with:
          name: nightly-cpu-report-${{ github.run_attempt }}
          path: reports/nightly

      - name: Keep the night
        if: always() && github.event_name == 'schedule'
        uses: actions/cache/save@v5
        with:
          path: runs/nightly
          key: nights-${{ github.run_id }}-${{ github.run_attempt }}
