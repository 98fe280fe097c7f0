"""The `lamina` command."""

import gc
from collections.abc import Sequence

lazy from lamina.cli.app import run

COLLECTION_THRESHOLD = 100_000


def main(arguments: Sequence[str] | None = None) -> None:
    """With no arguments the process is the command's own.

    Importing and compiling make many objects and little garbage, so it then looks for garbage less often.
    """
    if arguments is None:
        gc.set_threshold(COLLECTION_THRESHOLD)
    run(arguments)
    if arguments is None:
        gc.freeze()  # or Python would walk them all once more as it ends
