"""The `lamina` command."""

from lamina.cli.app import main

__all__ = ["main"]
