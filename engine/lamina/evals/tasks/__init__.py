"""The tasks that a config can name. Imports no JAX."""

from lamina.evals.tasks.generation import Generation
from lamina.evals.tasks.gsm8k import Gsm8k
from lamina.evals.tasks.hellaswag import HellaSwag
from lamina.evals.tasks.kl import KL
from lamina.evals.tasks.lambada import Lambada
from lamina.evals.tasks.metric import Metric
from lamina.evals.tasks.multiple_choice import Arc, Mmlu, MultipleChoice, TruthfulQA
from lamina.evals.tasks.passkey import Passkey
from lamina.evals.tasks.perplexity import Perplexity
from lamina.evals.tasks.rolling_perplexity import RollingPerplexity
from lamina.evals.tasks.speed import Speed
from lamina.evals.tasks.task import Record, Task
from lamina.evals.tasks.winogrande import Winogrande

_KINDS: list[type[Task]] = [
    Perplexity, RollingPerplexity, KL, HellaSwag, Winogrande, MultipleChoice, Arc, Mmlu, TruthfulQA, Lambada,
    Generation, Gsm8k, Passkey, Speed,
]  # fmt: skip
TASKS = {kind.type: kind for kind in _KINDS}

__all__ = ["TASKS", "Metric", "Record", "Task"]
