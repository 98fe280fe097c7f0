"""For what can only be seen in a new process."""

import os
import subprocess
import sys
import textwrap

HANG_SECONDS = 120


def run_python(code, *arguments, **environment):
    """What the code prints. It must end well, and without a traceback from any thread or exit handler."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    result = subprocess.run(command, capture_output=True, text=True, timeout=HANG_SECONDS, env=environment)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stdout + result.stderr
    return result.stdout.strip()
