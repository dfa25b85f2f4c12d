import os

from program import aptdet, shell


def test_init_copies_the_pipeline_and_keeps_edits(tmp_path):
    project = tmp_path / "my project"
    aptdet("init", project)
    assert os.access(project / "slurm/submit.sh", os.X_OK)
    (project / "slurm/settings.sh").write_text("mine")
    (project / "Makefile").unlink()
    (warning,) = aptdet("init", "--quiet", project).stderr.splitlines()
    assert "settings.sh" in warning and (project / "slurm/settings.sh").read_text() == "mine"
    assert "make stage2" in shell("make help", project).stdout


def test_submitting_asks_for_the_images_first(tmp_path):
    aptdet("init", tmp_path)
    done = shell("slurm/submit.sh", tmp_path)
    assert done.returncode == 1 and "IMAGES is empty" in done.stderr
