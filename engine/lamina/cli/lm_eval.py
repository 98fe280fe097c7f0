"""`lamina lm-eval`."""

import importlib.util
import json
import sys
from typing import Annotated

from cyclopts import Parameter

from lamina.errors import LaminaError

_OTHER_COMMANDS = ("ls", "validate")


def lm_eval(*arguments: Annotated[str, Parameter(allow_leading_hyphen=True)]) -> None:
    """Run lm-evaluation-harness on a model. The arguments after the model are lm-eval's own."""
    if importlib.util.find_spec("lm_eval") is None:
        raise LaminaError('lm-eval is not installed; install Lamina with its extra, as in ".[lm-eval]"')
    from lm_eval.__main__ import cli_evaluate

    importlib.import_module("lamina.evals.harness")  # registers it, as lm-eval 0.4.13 reads no entry points
    typed, sys.argv = sys.argv, ["lamina lm-eval", *_for_harness(list(arguments))]
    try:
        cli_evaluate()
    finally:
        sys.argv = typed


def _for_harness(arguments: list[str]) -> list[str]:
    if arguments[:1] == ["run"]:
        del arguments[0]
    if not arguments:
        return ["run", "--help"]
    if arguments[0] in _OTHER_COMMANDS:
        return arguments
    if not arguments[0].startswith("-"):  # as JSON, since a path may hold a comma
        arguments[:1] = ["--model_args", json.dumps({"pretrained": arguments[0]})]
    return ["run", "--model", "lamina", *arguments]
