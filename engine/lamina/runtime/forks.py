"""JAX's threads do not survive a fork, so a child that used a model would wait for ever."""

import os
import sys

from lamina.errors import LaminaError

_first_user: list[int] = []


def refuse_forked_child() -> None:
    """Call before any use of a device, and before any wait for one."""
    _first_user[:] = _first_user or [os.getpid()]
    if _first_user != [os.getpid()]:
        raise LaminaError(
            "Lamina cannot run in a process forked from one that has started JAX or loaded a model; "
            'start workers with multiprocessing.get_context("spawn")'
        )


def watch_forks() -> None:
    """Also refuse the child of a process whose own code started JAX."""

    def before() -> None:
        # JAX has no public way to ask this that would not start it.
        if not _first_user and getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None):
            _first_user.append(os.getpid())

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before)
