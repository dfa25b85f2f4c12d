"""Running aptdet from tests."""

import contextlib
import io
import shlex
import signal
import subprocess
import sys
from unittest import mock

from aptdet_cli.cli import main

APTDET = f"{shlex.quote(sys.executable)} -m aptdet_cli"


def shell(script, cwd):
    """Run a shell line in which `aptdet` is this checkout. For pipes, redirects and signals."""
    line = f'aptdet() {{ {APTDET} "$@"; }}; set -o pipefail; {script}'
    return subprocess.run(["bash", "-c", line], cwd=cwd, text=True, capture_output=True, input="")


def aptdet(*arguments, status=0):
    """Run a command in this process, which saves importing torch again. Returns stdout and stderr."""
    words = ["aptdet", *map(str, arguments)]
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    handler = signal.getsignal(signal.SIGTERM)
    with (
        mock.patch.multiple(sys, argv=words, stdout=out, stderr=err, unraisablehook=sys.unraisablehook),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(signal.signal, signal.SIGTERM, handler)
        try:
            main()
        except SystemExit as stop:
            code = stop.code or 0
    result = subprocess.CompletedProcess(words, code, *(s.buffer.getvalue().decode() for s in (out, err)))
    assert code == status, result.stderr
    return result
