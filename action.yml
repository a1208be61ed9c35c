name: pytest-gpubudget
description: Check GPU memory budgets and step times, and keep the reports and candidate baselines.

inputs:
  mode:
    description: check, update, or against
    default: check
  against:
    description: With mode against, the git revision to compare with, such as origin/main
    default: ""
  all:
    description: With true, tests without a marker are measured too
    default: "false"
  args:
    description: More arguments for pytest, quoted as for a shell; nothing in them is expanded
    default: ""
  baselines:
    description: The baseline folder
    default: baselines
  python:
    description: The Python that has pytest-gpubudget installed
    default: python
  working-directory:
    description: Where pytest is run
    default: .
  artifact:
    description: What the artifacts' names begin with; jobs of one run each need their own
    default: gpu-budget

outputs:
  reports:
    description: The folder with gpu-budget.json and gpu-budget.html
    value: ${{ steps.pytest.outputs.reports }}
  baselines:
    description: The folder with new or candidate baselines, if there are any
    value: ${{ steps.pytest.outputs.baselines }}

runs:
  using: composite
  steps:
    # Inputs go through the environment, so that none of them is read as a script.
    - id: pytest
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        GPUBUDGET_MODE: ${{ inputs.mode }}
        GPUBUDGET_AGAINST: ${{ inputs.against }}
        GPUBUDGET_ALL: ${{ inputs.all }}
        GPUBUDGET_ARGS: ${{ inputs.args }}
        GPUBUDGET_BASELINES: ${{ inputs.baselines }}
        GPUBUDGET_PYTHON: ${{ inputs.python }}
      run: |
        out=$(mktemp -d "$RUNNER_TEMP/gpubudget.XXXXXX")
        case "$GPUBUDGET_MODE" in
          check) set -- --gpu-budget "--gpu-budget-candidates=$out/baselines" ;;
          update) set -- --update-baselines ;;
          against) set -- "--gpu-budget-against=$GPUBUDGET_AGAINST" ;;
          *) echo "::error::mode has to be check, update or against"; exit 2 ;;
        esac
        case "$GPUBUDGET_ALL" in
          true) set -- "$@" --gpu-budget-all ;;
          false) ;;
          *) echo "::error::all has to be true or false"; exit 2 ;;
        esac
        echo "reports=$out/reports" >> "$GITHUB_OUTPUT"
        status=0
        "$GPUBUDGET_PYTHON" -c '
        import os, shlex, sys
        more = shlex.split(os.environ["GPUBUDGET_ARGS"])
        os.execv(sys.executable, [sys.executable, "-m", "pytest", *sys.argv[1:], *more])
        ' "$@" "--gpu-budget-baselines=$GPUBUDGET_BASELINES" \
          "--gpu-budget-report=$out/reports/gpu-budget.json" \
          "--gpu-budget-report=$out/reports/gpu-budget.html" || status=$?
        if [ "$GPUBUDGET_MODE" = update ] && [ -d "$GPUBUDGET_BASELINES" ]; then
          cp -R -- "$GPUBUDGET_BASELINES/." "$out/baselines"
        fi
        if [ -d "$out/baselines" ]; then
          echo "baselines=$out/baselines" >> "$GITHUB_OUTPUT"
        fi
        exit "$status"

    - if: ${{ !cancelled() && steps.pytest.outputs.reports }}
      uses: actions/upload-artifact@v6
      with:
        name: ${{ inputs.artifact }}-reports
        path: ${{ steps.pytest.outputs.reports }}

    - if: ${{ !cancelled() && steps.pytest.outputs.baselines }}
      uses: actions/upload-artifact@v6
      with:
        name: ${{ inputs.artifact }}-baselines
        path: ${{ steps.pytest.outputs.baselines }}
