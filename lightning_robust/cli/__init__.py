"""The `lightning-robust` command."""

from lightning_robust.cli._main import main

__all__ = ["main"]
