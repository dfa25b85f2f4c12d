from pathlib import Path

import click

from aptdet_cli.commands import options

FOLDER = click.Path(path_type=Path, exists=True, file_okay=False)


@click.command()
@click.argument("run", type=options.PATH)
@click.argument("folder", metavar="DIR", type=FOLDER)
@click.option("--val", type=FOLDER, metavar="DIR", help="Score on these. Default: a fifth of each class.")
@click.option(
    "--size", type=click.IntRange(32), default=224, metavar="PIXELS", help="Side of the central crop."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with accuracy as a fraction.")
@options.device
@options.seed
@options.quiet
def probe(
    run: Path, folder: Path, val: Path | None, size: int, as_json: bool, device: str | None, seed: int
) -> None:
    """Measure RUN's backbone by the accuracy of a linear classifier on its pooled features.

    DIR holds one folder of images for each class, as ImageNet does. The backbone stays frozen, and
    sees one central crop of each image. Features wait in $TMPDIR, at 4 bytes a channel and image, so
    memory hardly grows with the data.

    \b
    Examples:
      aptdet probe stage2 imagenet/train --val imagenet/val
    """
    import json

    from aptdet_cli.formats.runs import open_finished_run

    trained = open_finished_run(run)

    from aptdet_cli.detectors.factory import load_model
    from aptdet_cli.evaluation.probe import probe_backbone
    from aptdet_cli.hardware import choose_device
    from aptdet_cli.recipes import recipe_of

    backbone = load_model(trained).backbone.to(choose_device(device))
    result = probe_backbone(backbone, folder, val, size, seed, recipe_of(trained).input.tone)
    line = "top-1 accuracy {accuracy:.1%} on {scored} images of {classes} classes, fitted on {fitted}"
    click.echo(json.dumps(result) if as_json else line.format(**result))
