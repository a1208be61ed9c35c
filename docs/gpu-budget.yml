# Checks GPU budgets on a self-hosted runner. Copy this to .github/workflows/gpu-budget.yml,
# and the plugin's action.yml to .github/actions/gpu-budget/action.yml.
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

      - uses: ./.github/actions/gpu-budget
        with:
          args: --gpu-budget-device=cuda --gpu-budget-strict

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

      # Nothing is pushed: baselines go through review like any other change.
      - uses: ./.github/actions/gpu-budget
        with:
          mode: update
          args: --gpu-budget-device=cuda
