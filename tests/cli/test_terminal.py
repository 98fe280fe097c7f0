"""The command as a process: exit codes, signals, pipes and a terminal."""

import contextlib
import os
import pty
import select
import signal
import subprocess
import sys
import time

from runtime.processes import HANG_SECONDS

ENDLESS = ["--ignore-eos", "--context=65536"]


@contextlib.contextmanager
def started(*arguments, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    process = subprocess.Popen([sys.executable, "-m", "lamina", *map(str, arguments)], **pipes | options)
    signal.signal(signal.SIGINT, previous)
    with process:
        try:
            yield process
        finally:
            process.kill()


def read_until(descriptor, wanted):
    seen = b""
    while not seen or wanted not in seen:
        assert select.select([descriptor], [], [], HANG_SECONDS)[0], seen
        chunk = os.read(descriptor, 65536)
        assert chunk, seen
        seen += chunk
    return seen


def test_an_error_is_one_line_and_a_failure(tmp_path):
    with started("generate", tmp_path / "absent.gguf", "h") as process:
        out, err = process.communicate(timeout=HANG_SECONDS)
    assert (process.returncode, out) == (1, b"")
    assert err.decode() == f"lamina: {tmp_path / 'absent.gguf'}: the file is missing\n"


def test_ctrl_c(path):
    with started("generate", path, "h", *ENDLESS) as process:
        read_until(process.stdout.fileno(), b"")
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=HANG_SECONDS)
    assert (process.returncode, err) == (130, b"lamina: interrupted\n")


def test_a_reader_that_leaves(path):
    with started("tokenize", path, env=os.environ | {"PYTHONUNBUFFERED": ""}) as process:
        process.stdout.close()
        _, err = process.communicate(b"hello", timeout=HANG_SECONDS)
    assert (process.returncode, err) == (141, b"")


def test_interactive_chat_outlives_ctrl_c(path):
    keyboard, terminal = pty.openpty()
    with started("chat", path, *ENDLESS, stdin=terminal) as process:
        out, err = process.stdout.fileno(), process.stderr.fileno()
        read_until(out, b"> ")
        time.sleep(0.5)  # Python misses a signal that comes between the prompt and the read
        process.send_signal(signal.SIGINT)
        read_until(out, b"> ")
        os.write(keyboard, b"hi\n")
        read_until(out, b"")
        process.send_signal(signal.SIGINT)
        read_until(err, b"[turn dropped]")
        os.write(keyboard, b"\xff\n")
        read_until(err, b"[turn dropped]")
        os.write(keyboard, b"\x04")
        _, rest = process.communicate(timeout=HANG_SECONDS)
    os.close(keyboard)
    os.close(terminal)
    assert process.returncode == 0
    assert b"Traceback" not in rest
