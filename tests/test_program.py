"""What holds for the program as a whole: its start-up, its layers and its manual."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest
from program import aptdet

from aptdet_cli import cli

ROOT = Path(__file__).parent.parent
MANUAL = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.sh")]


def command(name):
    return cli.aptdet.get_command(None, name)


@pytest.mark.parametrize("words", [[], *([name] for name in cli.COMMANDS)], ids=str)
def test_help_imports_nothing_heavy(words):
    line = [sys.executable, "-X", "importtime", "-m", "aptdet_cli", *words, "--help"]
    done = subprocess.run(line, text=True, capture_output=True, check=True)
    assert "Examples:" in done.stdout
    assert not re.search(r"\| +(numpy|torch|h5py|tqdm|PIL)$", done.stderr, re.MULTILINE)


def test_wrong_usage_is_one_line_and_status_2():
    for words in (["nothing"], ["train"], ["featurize", "--shard", "2/2"]):
        assert len(aptdet(*words, status=2).stderr.splitlines()) == 1


def test_the_shell_completes_commands():
    asked = {"_APTDET_COMPLETE": "bash_complete", "COMP_WORDS": "aptdet fea", "COMP_CWORD": "1"}
    assert b"featurize" in subprocess.check_output(
        [sys.executable, "-m", "aptdet_cli"], env=os.environ | asked
    )


def test_the_man_pages_match_the_commands():
    assert subprocess.run([sys.executable, ROOT / "man/generate.py", "--check"]).returncode == 0


def test_every_documented_option_exists():
    texts = [file.read_text() for file in MANUAL] + [command(name).help for name in cli.COMMANDS]
    uses = re.findall(r"aptdet (\w+) ([^|;&`\n#]*)", "\n".join(texts).replace("\\\n", " "))
    uses = [(name, rest) for name, rest in uses if name in cli.COMMANDS]
    assert len(uses) > 50
    for name, rest in uses:
        options = command(name).get_params(click.Context(command(name)))
        known = {spelling for option in options for spelling in option.opts + option.secondary_opts}
        assert set(re.findall(r"(?<!\S)--?[a-z][\w-]*", rest)) <= known, shlex.join([name, rest])
