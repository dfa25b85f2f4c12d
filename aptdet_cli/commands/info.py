from pathlib import Path

import click

from aptdet_cli.commands import options


@click.command()
@click.argument("files", nargs=-1, type=options.PATH, metavar="[FILE]...")
@click.option("--check", is_flag=True, help="Read everything and test the checksums.")
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON for each FILE.")
@click.option("--field", metavar="KEY", help="Print only this key of the JSON, as in steps or images.")
@options.quiet
def info(files: tuple[Path, ...], check: bool, as_json: bool, field: str | None) -> None:
    """Say what a file or run holds, and check it.

    FILE is feature maps, proposals or boxes, in a file or a pipe, a folder of labels, or a run. The
    summary gives its contents, where its images are, and the commands and settings that made it.

    With --check, every checksum of an HDF5 file, a stream or a model is tested. COCO JSON has none, so
    it is only parsed. Each cut or damaged FILE is named on standard error, and the status is then 1.
    With --quiet too, nothing else is printed.

    \b
    Examples:
      aptdet info stage0.h5 stage1
      aptdet info --check --quiet proposals/*.h5
      aptdet info --json stage1 | jq .steps
    """
    import json
    import logging

    from aptdet_cli.errors import UserError
    from aptdet_cli.formats.summaries import as_lines, summarise

    log, failed = logging.getLogger(__name__), False
    for source in files or [Path("-")]:
        try:
            facts = summarise(source, check)
            if field and field not in facts:
                raise UserError(f"{source}: has no field {field}; choose from {', '.join(facts)}")
        except (UserError, OSError) as error:
            log.error("%s", error)
            failed = True
            continue
        if field or as_json:
            value = facts[field] if field else facts
            click.echo(value if isinstance(value, str) and not as_json else json.dumps(value))
        elif log.isEnabledFor(logging.INFO) or not check:
            lines = as_lines(facts) + [("check", "passed")] * check
            width = max(len(label) for label, _ in lines)
            click.echo("standard input" if str(source) == "-" else click.format_filename(source))
            for label, text in lines:
                shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
                click.echo(f"  {label:{width}}  {shown}")
    if failed:
        raise click.exceptions.Exit(1)
