# docs/nightly.md tells how to set up the runner. No pull request may trigger this: it runs on our own machine.
name: Nightly

on:
  schedule:
    - cron: "17 1 * * *"
  workflow_dispatch:
    inputs:
      vllm:
        description: A vLLM version, or the https address of a wheel, to try against the nights
        type: string
      new_anchor:
        description: Ignore earlier nights; if this one is good, it becomes the anchor
        type: boolean

permissions:
  contents: read

concurrency:
  group: nightly

jobs:
  night:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 420
    steps:
      - name: Remove the last report
        run: rm -rf reports/nightly

      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Install, with kvcached
        timeout-minutes: 45
        continue-on-error: true # The night then runs what it can, and names what it could not.
        run: make kvcached

      - name: Run the night
        timeout-minutes: 360 # The most that a step may have: the preset's budget_minutes, and the report.
        continue-on-error: true # make has one exit code for every failure; the steps below tell them apart.
        env:
          # Values reach the harness as variables. make would hand anything in ARGS to a shell.
          NIGHTLY_VLLM: ${{ inputs.vllm }}
          NEW_ANCHOR: ${{ inputs.new_anchor }}
          OTHER_BRANCH: ${{ github.event_name != 'schedule' && github.ref_name != github.event.repository.default_branch }}
          RUNS_DIR: ${{ vars.NIGHTLY_RUNS_DIR }}
        run: |
          export NIGHTLY_RUNS_DIR="${RUNS_DIR:-$HOME/kvharness-runs}"
          flags=""
          if [ "$NEW_ANCHOR" = true ]; then flags="$flags --new-anchor"; fi
          if [ "$OTHER_BRANCH" = true ]; then flags="$flags --trial"; fi
          make nightly ARGS="$flags"

      - name: Read the outcome
        id: night
        if: always()
        run: python3 -m harness.nightly.notice reports/nightly

      - name: Upload the report
        if: always()
        uses: actions/upload-artifact@v6
        with:
          name: nightly-report-${{ github.run_attempt }}
          path: reports/nightly

      - name: Regression
        if: always() && steps.night.outputs.outcome == 'regression'
        run: |
          echo "::error title=Regression::A cell got worse. The job summary says which."
          exit 1

      - name: No verdict
        if: always() && steps.night.outputs.outcome == 'undecided'
        run: |
          echo "::error title=No verdict::The canary was missed, or a cell gave too little evidence."
          exit 3

      - name: Broken infrastructure
        if: always() && !contains(fromJSON('["good", "regression", "undecided"]'), steps.night.outputs.outcome)
        env:
          OUTCOME: ${{ steps.night.outputs.outcome }}
        run: |
          if [ -z "$OUTCOME" ]; then
            echo "# Nightly: BROKEN INFRASTRUCTURE. The checkout failed, or there is no python3." >>"$GITHUB_STEP_SUMMARY"
          fi
          echo "::error title=Broken infrastructure::Something could not be measured. No regression was found."
          exit 3
