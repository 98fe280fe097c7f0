"""The tasks that a config can name. Imports no JAX."""

from lamina.evals.tasks.metric import Metric
from lamina.evals.tasks.task import Record, Task

TASKS: dict[str, type[Task]] = {}

__all__ = ["TASKS", "Metric", "Record", "Task"]
