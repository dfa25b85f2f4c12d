from pathlib import Path

import click

from aptdet_cli.commands import options


@click.command()
@click.argument("boxes", type=options.PATH, required=False)
@click.option("-o", "--output", type=options.PATH, metavar="RUN", required=True, help="The run's folder.")
@click.option("--recipe", metavar="NAME_OR_FILE", help="Default: the detector's quick recipe.")
@click.option("--detector", metavar="NAME", help="One that `aptdet recipes` lists. Default: lite.")
@click.option("--backbone", metavar="NAME", help="A timm model, in place of the recipe's.")
@click.option("--weights", metavar="FILE", help="The backbone's weights, or `none` to start from scratch.")
@click.option(
    "--init", type=options.PATH, metavar="RUN", help="Start from this run's architecture and weights."
)
@click.option(
    "--model-of", metavar="RECIPE", help="Take the architecture from this recipe, as a baseline does."
)
@click.option("--epochs", type=click.FloatRange(0, min_open=True), metavar="N", help="Train for N epochs.")
@click.option("--steps", type=click.IntRange(1), metavar="N", help="Train for N steps.")
@click.option("--class-agnostic", is_flag=True, help="Treat all boxes as one class.")
@click.option(
    "--val", type=options.PATH, metavar="BOXES", help="Report AP on these, and keep the best weights."
)
@click.option("--val-images", type=options.PATH, metavar="DIR", help="As --images, for --val.")
@options.overrides
@click.option("--move-outdated", is_flag=True, help="If RUN holds a different run, rename that to RUN.oldN.")
@click.option("--save-every", type=click.FloatRange(0), default=180, metavar="SECONDS", help="Between saves.")
@options.cache
@options.images
@options.device
@options.seed
@options.quiet
def train(
    boxes: Path | None,
    output: Path,
    recipe: str | None,
    detector: str | None,
    backbone: str | None,
    weights: str | None,
    init: Path | None,
    model_of: str | None,
    epochs: float | None,
    steps: int | None,
    class_agnostic: bool,
    val: Path | None,
    val_images: Path | None,
    overrides: tuple[str, ...],
    move_outdated: bool,
    save_every: float,
    cache: Path | None,
    images_dir: Path | None,
    device: str | None,
    seed: int,
) -> None:
    """Train a detector on BOXES, which may be pseudo-labels or real ones.

    With --init, all weights come from that run, but for the class layers if the classes differ.

    A run is identified by its labels, recipe, seed and starting weights. The same command resumes an
    unfinished run, and does nothing to a finished one; a different run in RUN is refused. On SIGTERM,
    SIGUSR1 or Ctrl-C, training saves and exits with status 1.

    Under torchrun or srun, the processes share each step's batch with no further options.

    \b
    Examples:
      aptdet train stage0.h5 -o stage1
      aptdet train labels.json --init stage2 --val val.json -o tuned
      aptdet train stage0.h5 --detector fcos --set schedule.lr=3e-4 -o fcos1
      torchrun --nproc-per-node 8 -m aptdet_cli train stage0.h5 --recipe quick-large -o stage1
    """
    if epochs and steps:
        raise click.UsageError("give --epochs or --steps, not both")
    if init and model_of:
        raise click.UsageError("give --init or --model-of, not both")
    from aptdet_cli.data.labels import check_validation, read_labels
    from aptdet_cli.formats.runs import open_finished_run

    start = open_finished_run(init) if init else None
    labels = read_labels(boxes, images_dir, class_agnostic)
    validation = None
    if val:
        validation = read_labels(val, val_images, class_agnostic)
        check_validation(validation, labels, val)

    from aptdet_cli.detectors.factory import recipe_of
    from aptdet_cli.recipes import load_recipe
    from aptdet_cli.training.distributed import join_ranks
    from aptdet_cli.training.job import train_run
    from aptdet_cli.training.planning import choose_recipe, plan_run, shorthand_overrides

    changes = [*overrides, *shorthand_overrides(backbone, weights, epochs, steps)]
    like = recipe_of(start) if start else load_recipe(model_of) if model_of else None
    chosen = choose_recipe(recipe, detector, like, changes, labels)
    run = plan_run(output, chosen, labels, boxes, start, validation, seed)
    with join_ranks(device) as ranks:
        train_run(
            run,
            labels,
            start,
            validation,
            ranks,
            seed=seed,
            cache=cache,
            move_outdated=move_outdated,
            save_seconds=save_every,
        )
