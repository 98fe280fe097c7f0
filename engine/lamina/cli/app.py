"""Wires the commands up, and turns errors into one line each."""

import io
import os
import sys
from collections.abc import Sequence

import pydantic
from cyclopts import App, CycloptsError, Parameter

from lamina.cli.bench import bench
from lamina.cli.convert import convert, merge
from lamina.cli.embed import embed
from lamina.cli.evaluate import evaluate
from lamina.cli.imatrix import imatrix
from lamina.cli.inspection import inspect
from lamina.cli.lm_eval import lm_eval
from lamina.cli.ngrams import ngrams
from lamina.cli.serve import serve
from lamina.cli.text import chat, generate, tokenize
from lamina.errors import LaminaError
from lamina.options import invalid_option

app = App(
    name="lamina",
    help="Run GGUF language models in JAX.",
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
)
for command in (generate, chat, serve, embed, tokenize, inspect, bench, imatrix, ngrams, convert, merge):
    app.command(command)
app.command(evaluate, name="eval")
app.command(lm_eval, help_flags=(), version_flags=())  # every flag is lm-eval's


def run(arguments: Sequence[str] | None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may say what the terminal cannot encode
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, result_action="return_none", exit_on_error=False, print_error=False)
        sys.stdout.flush()  # here, where a broken pipe is caught
    except (LaminaError, CycloptsError) as error:
        cause = error.__cause__ or error.__context__
        sys.exit(f"lamina: {invalid_option(cause) if isinstance(cause, pydantic.ValidationError) else error}")
    except KeyboardInterrupt:
        print("\n" * sys.stderr.isatty() + "lamina: interrupted", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # as in `lamina inspect model.gguf | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
