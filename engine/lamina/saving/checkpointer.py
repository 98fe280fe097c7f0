"""Orbax, kept apart from the caller's event loop, logs and other processes."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np


def store(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    _run(lambda checkpointer: checkpointer.save(folder, arrays))


def store_mappable(folder: Path, content: np.ndarray) -> Path:
    """Returns a file of exactly these bytes: the one chunk of an uncompressed Zarr array."""
    _run(lambda checkpointer: checkpointer.save(folder, {"bytes": content}), use_ocdbt=False)
    file = folder / "bytes" / "0"
    if file.stat().st_size != content.nbytes:
        raise OSError("this version of orbax does not write an array as one plain file")
    return file


def restore(folder: Path) -> dict[str, np.ndarray]:
    return _run(lambda checkpointer: checkpointer.restore(folder))


def _run(action: Callable[[Any], Any], use_ocdbt: bool = True) -> Any:
    def run() -> Any:
        import orbax.checkpoint as ocp  # type: ignore[import-untyped]  # slow to import

        process = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
        handler = ocp.PyTreeCheckpointHandler(
            use_ocdbt=use_ocdbt, use_compression=False, multiprocessing_options=alone
        )
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            return action(checkpointer)

    # On a thread of its own, since orbax replaces the event loop of the thread that calls it.
    with _quiet(), ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(run).result()
        except ValueError as error:  # how TensorStore reports a full disk
            raise OSError(str(error).partition(" [")[0]) from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    from absl import logging as absl_logging

    def not_from_orbax(record: logging.LogRecord) -> bool:
        return "orbax" not in Path(record.pathname).parts

    placeholder = logging.NullHandler()  # absl configures a root logger that has no handler
    logging.root.addHandler(placeholder)
    absl_logging.get_absl_logger().addFilter(not_from_orbax)
    try:
        yield
    finally:
        absl_logging.get_absl_logger().removeFilter(not_from_orbax)
        logging.root.removeHandler(placeholder)
