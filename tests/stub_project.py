"""A project whose `aptdet` is stub_aptdet.sh, to test what the pipeline runs without running it."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from aptdet_cli.commands.init import PIPELINE

STUB = Path(__file__).with_name("stub_aptdet.sh")
LOOKING = ("list", "recipes", "info", "convert --quiet", "tabulate")  # these make no result


@dataclass
class Project:
    folder: Path

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def read(self, name):
        return (self.folder / name).read_text()

    def run(self, *command, status=0, **variables):
        """Returns the finished process. Its `calls` are the aptdet commands that did any work."""
        self.write("calls", "")
        env = {"PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}", "CALLS": str(self.folder / "calls")}
        done = subprocess.run(
            command, cwd=self.folder, env=env | variables, text=True, capture_output=True, input=""
        )
        assert done.returncode == status, done.stdout + done.stderr
        done.calls = [call for call in self.read("calls").splitlines() if not call.startswith(LOOKING)]
        done.commands = [call.split()[0] for call in done.calls]
        return done

    def make(self, *words, **options):
        return self.run("make", "IMAGES=photos", *words, **options)

    def copied(self, name):
        """As `cp -r` might leave it: every time is new, and the first results seem the latest."""
        copy = shutil.copytree(self.folder, self.folder.with_name(name), symlinks=True)
        for age, path in enumerate(sorted(copy.rglob("*"), key=lambda path: path.lstat().st_mtime)):
            os.utime(path, (1e9 - age,) * 2, follow_symlinks=False)
        return Project(copy)


def new_project(folder):
    """Five photos, of which LABELS holds three and VAL one of those. other.json is a VAL from elsewhere."""
    project = Project(shutil.copytree(PIPELINE, folder))
    (folder / "bin").mkdir()
    (folder / "bin/aptdet").symlink_to(STUB)
    for name in ("photos/0", "photos/1", "photos/2", "photos/3", "photos/4", "other/0"):
        project.write(f"{name}.jpg", name)
    project.write("labels.json", "photos/0.jpg\nphotos/1.jpg\nphotos/2.jpg\n")
    project.write("val.json", "photos/2.jpg\n")
    project.write("other.json", "other/0.jpg\n")
    project.write("names.csv", "id,name\n")
    return project
