"""`python -m pytest_gpubudget` is the gpubudget command."""

from pytest_gpubudget.cli import main

raise SystemExit(main())
