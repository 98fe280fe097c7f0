"""JAX's threads do not survive a fork, so a child that used a model would wait for ever."""

import os

from lamina.errors import LaminaError

_first_user: list[int] = []


def refuse_forked_child() -> None:
    """Call before any use of a device."""
    _first_user[:] = _first_user or [os.getpid()]
    if _first_user != [os.getpid()]:
        raise LaminaError(
            "Lamina cannot run in a process forked from one that has loaded a model; "
            'start workers with multiprocessing.get_context("spawn")'
        )
