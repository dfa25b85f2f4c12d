from pathlib import Path

import click

from aptdet_cli.commands import options

PIPELINE = Path(__file__).parent.parent / "pipeline"


@click.command()
@click.argument("folder", type=click.Path(path_type=Path, file_okay=False), metavar="DIR")
@options.quiet
def init(folder: Path) -> None:
    """Copy the pipeline's Makefile and SLURM scripts into a folder.

    DIR is made if it does not exist. A file that is already there is never overwritten: if it differs
    from this version's, it is named, and deleting it and running init again brings the new one.

    On one machine, run make in DIR. On a cluster, fill in slurm/settings.sh and run slurm/submit.sh, which
    queues the same Makefile's steps.

    \b
    Examples:
      aptdet init project && make -C project stage2 IMAGES=$PWD/photos
      aptdet init project && $EDITOR project/slurm/settings.sh && project/slurm/submit.sh
    """
    import logging

    from aptdet_cli.files.output import atomic_path

    log = logging.getLogger(__name__)
    for source in sorted(PIPELINE.rglob("*")):
        if source.is_dir() or "__pycache__" in source.parts:
            continue
        target, contents = folder / source.relative_to(PIPELINE), source.read_bytes()
        if not (target.exists() or target.is_symlink()):
            target.parent.mkdir(parents=True, exist_ok=True)
            with atomic_path(target) as partial:
                partial.touch(0o777 if contents.startswith(b"#!") else 0o666)  # installers may drop modes
                partial.write_bytes(contents)
            log.info("wrote %s", target)
        elif not target.is_file() or target.read_bytes() != contents:
            log.warning("kept %s, which differs from this version's", target)
