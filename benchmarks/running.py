"""Running aptdet's commands from a benchmark."""

import subprocess
import sys


def aptdet(*arguments: object, given: bytes = b"") -> bytes:
    command = [sys.executable, "-m", "aptdet_cli", *map(str, arguments), "--quiet"]
    return subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True).stdout
