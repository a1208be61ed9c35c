# Checks GPU budgets on a self-hosted runner. Copy to .github/workflows/gpu-budget.yml.
# Register one runner per GPU, with the label "gpu" and its own CUDA_VISIBLE_DEVICES.
name: GPU budget

on:
  push:
    branches: [main]
  pull_request:
  # "Run workflow" records new baselines for the chosen branch.
  workflow_dispatch:

permissions:
  contents: read

# Only a newer push to the same pull request cancels a run. One group for all runs would not
# be a queue: by default a group keeps one waiting run, and cancels the one that waited before.
concurrency:
  group: gpu-budget-${{ github.event.pull_request.number || github.run_id }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

env:
  # Must list pytest-gpubudget and a CUDA build of torch.
  REQUIREMENTS: requirements.txt

jobs:
  check:
    # Keeps forks off the runner, unless they edit this file: restrict forks in the
    # repository's Actions settings too.
    if: >-
      github.event_name == 'push' ||
      (github.event_name == 'pull_request' &&
      github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: [self-hosted, linux, "${{ vars.GPU_RUNNER_LABEL || 'gpu' }}"]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Install
        timeout-minutes: 20
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/python" -m pip install -r "$REQUIREMENTS"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"

      # The lock is per GPU, and holds between runners and repositories on one machine.
      # It is a directory so that runners under different users can all open it.
      - name: Check budgets
        id: measure
        timeout-minutes: 90
        run: |
          gpu=$(python -c 'import torch; print(torch.cuda.get_device_properties(0).uuid)')
          lock="${GPU_LOCK_DIR:-/tmp}/gpu-budget-$gpu.lock"
          mkdir -p "$lock"
          flock --verbose --wait 3600 "$lock" \
            python -m pytest --gpu-budget --gpu-budget-device=cuda --gpu-budget-strict \
            --gpu-budget-report=reports/gpu-budget.json \
            --gpu-budget-report=reports/gpu-budget.md

      - name: Write the summary
        if: ${{ !cancelled() && steps.measure.outcome != 'skipped' }}
        run: |
          if [ -f reports/gpu-budget.md ]; then
            cat reports/gpu-budget.md
          else
            echo "No report was written: see the log."
          fi >> "$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() && steps.measure.outcome != 'skipped' }}
        with:
          name: gpu-budget-reports
          path: reports/

  # GitHub counts a skipped job as passed, so a fork's pull request would look checked.
  unchecked-fork:
    if: >-
      github.event_name == 'pull_request' &&
      github.event.pull_request.head.repo.full_name != github.repository
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions: {}
    steps:
      - run: |
          echo "::error::GPU budgets are not checked for forks." \
            "Review the changes, then open a pull request from a branch of this repository."
          exit 1

  update-baselines:
    if: github.event_name == 'workflow_dispatch'
    runs-on: [self-hosted, linux, "${{ vars.GPU_RUNNER_LABEL || 'gpu' }}"]
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Install
        timeout-minutes: 20
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/python" -m pip install -r "$REQUIREMENTS"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"

      - name: Record baselines
        id: measure
        timeout-minutes: 150
        run: |
          gpu=$(python -c 'import torch; print(torch.cuda.get_device_properties(0).uuid)')
          lock="${GPU_LOCK_DIR:-/tmp}/gpu-budget-$gpu.lock"
          mkdir -p "$lock"
          flock --verbose --wait 3600 "$lock" \
            python -m pytest --update-baselines --gpu-budget-device=cuda \
            --gpu-budget-report=reports/gpu-budget.json \
            --gpu-budget-report=reports/gpu-budget.md

      # Nothing is pushed: baselines go through review like any other change.
      - name: Write the patch and the summary
        if: ${{ !cancelled() && steps.measure.outcome != 'skipped' }}
        run: |
          mkdir -p baselines reports
          git add --all baselines
          git diff --cached --binary -- baselines > reports/baselines.patch
          {
            if [ -s reports/baselines.patch ]; then
              echo "Baselines changed. Apply reports/baselines.patch from the gpu-baselines artifact."
            else
              echo "No baseline changed."
            fi
            echo
            if [ -f reports/gpu-budget.md ]; then
              cat reports/gpu-budget.md
            else
              echo "No report was written: see the log."
            fi
          } >> "$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() && steps.measure.outcome != 'skipped' }}
        with:
          name: gpu-baselines
          path: |
            baselines/
            reports/
