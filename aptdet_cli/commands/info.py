from pathlib import Path

import click

from aptdet_cli.commands import options


@click.command()
@click.argument("files", nargs=-1, type=options.PATH, metavar="[FILE]...")
@click.option("--check", is_flag=True, help="Read everything and test the checksums.")
@options.quiet
def info(files: tuple[Path, ...], check: bool) -> None:
    """Say what a file or run holds, and check it.

    FILE is feature maps, proposals or boxes, in a file or a pipe, or the folder of a run. The summary
    gives its contents, where its images are, and the commands and settings that made it.

    With --check, every checksum of an HDF5 file, a stream or a model is tested. COCO JSON has none, so
    it is only parsed. Each cut or damaged FILE is named on standard error, and the status is then 1.
    With --quiet too, nothing else is printed.

    \b
    Examples:
      aptdet info stage0.h5 stage1
      aptdet info --check --quiet proposals/*.h5
    """
    import logging

    from aptdet_cli.errors import UserError
    from aptdet_cli.formats.summaries import summarise

    log, failed = logging.getLogger(__name__), False
    for source in files or [Path("-")]:
        try:
            lines = summarise(source, check) + [("check", "passed")] * check
        except (UserError, OSError) as error:
            log.error("%s", error)
            failed = True
            continue
        if log.isEnabledFor(logging.INFO) or not check:
            width = max(len(label) for label, _ in lines)
            click.echo("standard input" if str(source) == "-" else click.format_filename(source))
            for label, text in lines:
                shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
                click.echo(f"  {label:{width}}  {shown}")
    if failed:
        raise click.exceptions.Exit(1)
