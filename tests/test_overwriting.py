"""No command replaces its own input."""

import shutil

import pytest
from labelled import coco, photos, save
from program import aptdet, shell

from aptdet_cli.files.drawn import mark_drawn


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos(tmp_path / "photos", "a.jpg", "b.jpg")
    save(tmp_path / "labels.json", coco(["photos/a.jpg", "photos/b.jpg"]))
    shutil.copy("labels.json", "other.json")
    (tmp_path / "list.txt").write_text("photos/a.jpg\n")
    (tmp_path / "soft.json").symlink_to("labels.json")
    (tmp_path / "hard.json").hardlink_to("labels.json")
    (tmp_path / "photo.json").symlink_to("photos/a.jpg")
    (tmp_path / "here").symlink_to(".")
    for name in ("run/run.json", "run/model.safetensors", "voc/a.xml", "weights.pth", "clip.mp4"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("precious")
    return tmp_path


@pytest.mark.parametrize(
    "line",
    [
        "subset labels.json --fraction 0.5 -o labels.json",
        "subset labels.json --fraction 0.5 -o soft.json",
        "subset soft.json --fraction 0.5 -o here/labels.json",
        "subset labels.json --fraction 0.5 -o hard.json",
        "evaluate other.json --truth labels.json -o labels.json",
        "convert other.json labels.json -o labels.json",
        "convert voc -o voc/a.xml",
        "subset . --fraction 0.5 -o labels.json",
        "list list.txt -o list.txt",
        "list photos --without list.txt -o list.txt",
        "list photos -o photos/a.jpg",
        "list labels.json -o photo.json",
        "predict run labels.json -o labels.json",
        "predict run photos -o run/run.json",
        "export run --to timm -o run/model.safetensors",
        "featurize photos --weights weights.pth -o weights.pth",
        "show labels.json -o clip.mp4",
        "train labels.json --init run -o run",
        "tabulate labels.json --plot labels.json",
    ],
)
def test_an_input_is_never_the_output(project, line):
    output = project / line.split()[-1]
    before = output.is_file() and output.read_bytes()
    (message,) = aptdet(*line.split(), status=1).stderr.splitlines()
    assert "would be overwritten" in message
    assert (output.is_file() and output.read_bytes()) == before


def test_nor_is_redirected_standard_input(project):
    done = shell("aptdet list -o list.txt < list.txt", project)
    assert done.returncode == 1 and "standard input" in done.stderr
    assert (project / "list.txt").read_text() == "photos/a.jpg\n"


@pytest.mark.parametrize("output", ["photos/list.txt", "run/images.txt", "other.json"])
def test_an_earlier_result_is_replaced_and_keeps_its_permissions(project, output):
    (project / output).write_text("earlier")
    (project / output).chmod(0o640)
    aptdet("list", "photos", "-o", output)
    assert len((project / output).read_text().splitlines()) == 2
    assert (project / output).stat().st_mode & 0o777 == 0o640


def test_converting_into_the_input_folder_can_be_repeated(project):
    (project / "voc/a.xml").write_text(
        "<annotation><filename>a.jpg</filename><size><width>64</width><height>48</height></size><object>"
        "<name>cat</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox></object>"
        "</annotation>"
    )
    photos(project / "voc", "a.jpg")
    aptdet("convert", "voc", "-o", "voc/out.json")
    first = (project / "voc/out.json").read_text()
    aptdet("convert", "voc", "-o", "voc/out.json")
    assert (project / "voc/out.json").read_text() == first


def test_drawings_beside_the_photos_are_not_photos(project):
    mark_drawn([project / "photos/a.jpg.png"])
    photos(project / "photos", "a.jpg.png")
    (project / "found.txt").write_text("".join(f"{path}\n" for path in project.glob("photos/*")))
    wanted = [str(project / "photos" / name) for name in ("a.jpg", "b.jpg")]
    assert aptdet("list", "photos").stdout.split() == aptdet("list", "found.txt").stdout.split() == wanted
