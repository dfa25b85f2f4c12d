"""No half file under a final name, whatever stops the writer."""

import os
import pty
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from generated_tables import save_features, save_proposals, writer
from program import aptdet, shell

from aptdet_cli.errors import UserError
from aptdet_cli.files.output import atomic_path, open_output

ENDLESS = "save_features({}, 10**6, 1000)"
TO_FILE = writer(ENDLESS.format("Path('out.h5')"))


def stop_while_writing(command, folder, number, delay):
    before = set(folder.rglob("*.h5"))
    process = subprocess.Popen(
        f"exec {command}",
        shell=True,
        cwd=folder,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )
    while process.poll() is None and not any(p.stat().st_size for p in set(folder.rglob("*.h5")) - before):
        time.sleep(0.01)
    time.sleep(delay)
    process.send_signal(number)
    try:
        return process.communicate(timeout=30)[1].strip(), process.returncode
    finally:
        process.kill()


def test_kills_leave_the_earlier_result_and_no_pile(tmp_path):
    earlier = save_features(tmp_path / "out.h5").read_bytes()
    for delay in np.random.default_rng(0).uniform(0, 0.05, 3):
        assert stop_while_writing(TO_FILE, tmp_path, signal.SIGKILL, delay)[1] == -signal.SIGKILL
        assert (tmp_path / "out.h5").read_bytes() == earlier
        assert len(list(tmp_path.glob(".out.h5.partial/*"))) == 1
    save_features(tmp_path / "out.h5")
    assert [path.name for path in tmp_path.iterdir()] == ["out.h5"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_polite_stop_leaves_nothing(tmp_path, number):
    message, status = stop_while_writing(TO_FILE, tmp_path, number, 0.03)
    assert status > 0 and len(message.splitlines()) <= 1
    assert not list(tmp_path.iterdir())


def test_a_stop_that_lands_in_a_finalizer_is_not_lost(tmp_path):
    stop = "__import__('signal').raise_signal(15)"
    work = f"[type('T', (), dict(__del__=lambda _: {stop}))() and 0, __import__('time').sleep(20)]"
    assert shell(writer(work), tmp_path).returncode == 128 + signal.SIGTERM


def test_what_a_killed_redirect_leaves_is_refused(tmp_path):
    stop_while_writing(f"{writer(ENDLESS.format(None))} > out.h5", tmp_path, signal.SIGKILL, 0.05)
    assert "out.h5: " in aptdet("info", tmp_path / "out.h5", status=1).stderr


@pytest.mark.parametrize(
    "command",
    [
        TO_FILE,
        "aptdet cluster -q in.h5 -o out.h5",
        "aptdet cluster -q in.h5 -o out.json",
        "cat in.h5 | aptdet cluster",
    ],
    ids=["features", "boxes", "json", "scratch"],
)
def test_a_full_disk_is_one_line(tmp_path, command):
    save_proposals(tmp_path / "in.h5")
    done = shell(f"ulimit -f 20; {command}", tmp_path)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "file too large; " in line
    assert [path.name for path in tmp_path.iterdir()] == ["in.h5"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_standard_output_is_one_line(tmp_path):
    save_proposals(tmp_path / "in.h5")
    done = shell("aptdet cluster -q in.h5 > /dev/full", tmp_path)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "standard output: no space left" in line


def test_a_closed_pipe_ends_the_writer_quietly(tmp_path):
    assert shell(f"{writer(ENDLESS.format(None))} | head -c 9", tmp_path).stderr == ""


def test_hdf5_is_not_appended(tmp_path):
    done = shell(f"echo earlier > out; {writer('save_features(None)')} >> out", tmp_path)
    assert done.returncode == 1 and (tmp_path / "out").read_text() == "earlier\n"


def test_hdf5_never_reaches_a_terminal(monkeypatch):
    master, terminal = pty.openpty()
    with os.fdopen(master), os.fdopen(terminal, "w") as stdout:
        monkeypatch.setattr("sys.stdout", stdout)
        with pytest.raises(UserError, match="terminal"):
            save_features(None)


def test_of_two_writers_the_later_wins_whole(tmp_path):
    with pytest.raises(UserError, match="another job"), open_output(tmp_path / "out", False) as earlier:
        earlier.write(b"first ")
        with open_output(tmp_path / "out", False) as later:
            later.write(b"second")
        earlier.write(b"still first")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["second"]


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to("target")
    with atomic_path(tmp_path / "link") as partial:
        partial.write_text("new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "target").read_text() == "new"


def test_a_bad_output_is_refused_before_the_input_is_read(tmp_path):
    assert "does not exist" in aptdet("cluster", "absent.h5", "-o", tmp_path / "a/b.h5", status=1).stderr
    assert "is a folder" in aptdet("cluster", "absent.h5", "-o", tmp_path, status=1).stderr
