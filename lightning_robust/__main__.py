"""`python -m lightning_robust`, which is the form that torchrun takes."""

import sys

from lightning_robust.cli import main

if __name__ == "__main__":
    sys.exit(main())
