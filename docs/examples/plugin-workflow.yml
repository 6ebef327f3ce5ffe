# For the repository of a backend or a connector: copy this to .github/workflows/kvharness.yml.
# Set the repository variable KVHARNESS_SOURCE to where pip finds kvharness, such as git+https://HOST/kvharness@COMMIT.
name: kvharness

on: pull_request

permissions:
  contents: read

jobs:
  verify:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - name: Make room for vLLM
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL

      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # The merge base has to be there.
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      - name: Install kvharness, vLLM and the plugin
        env:
          SOURCE: ${{ vars.KVHARNESS_SOURCE }}
        run: pip install --no-cache-dir "kvharness[vllm] @ $SOURCE" .

      - name: Test the change
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: kvharness verify --checkout . --base "$BASE" runs_dir="$RUNNER_TEMP/runs" reports_dir="$RUNNER_TEMP/reports"

      - name: Show the result
        if: always()
        run: cat "$RUNNER_TEMP/reports/checkout/pull-request.md" >> "$GITHUB_STEP_SUMMARY"

      - name: Keep the report and the replay
        if: failure()
        uses: actions/upload-artifact@v6
        with:
          name: kvharness-${{ github.run_attempt }}
          path: |
            ${{ runner.temp }}/reports
            ${{ runner.temp }}/runs
