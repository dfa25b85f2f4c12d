from importlib.util import find_spec
from typing import Any

import click

from aptdet_cli.commands import options


def _print_default_recipe(context: click.Context, _: click.Parameter, asked: bool) -> None:
    if asked:
        from aptdet_cli.detectors import DEFAULT_DETECTOR, default_recipe
        from aptdet_cli.hardware import device_name

        click.echo(default_recipe(DEFAULT_DETECTOR, real_labels=False, on_gpu=device_name(None) == "cuda"))
        context.exit()


@click.command()
@click.argument("boxes", type=options.PATH, required=False)
@click.option("-o", "--output", type=options.PATH, metavar="RUN", required=True, help="The run's folder.")
@click.option("--recipe", metavar="NAME_OR_FILE", help="Default: the detector's quick recipe.")
@click.option(
    "--default-recipe",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_default_recipe,
    help="Print the name of this machine's default recipe for pretraining, and exit.",
)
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
@click.option("--steps", type=click.IntRange(1), metavar="N", help="Train for N steps on BOXES.")
@click.option("--class-agnostic", is_flag=True, help="Treat all boxes as one class.")
@click.option(
    "--unlabelled", type=options.PATH, metavar="IMAGES", help="After BOXES, self-train on these images too."
)
@options.scale
@click.option(
    "--val", type=options.PATH, metavar="BOXES", help="Report AP on these, and never train on them."
)
@click.option("--val-images", type=options.PATH, metavar="DIR", help="As --images, for --val.")
@click.option("--val-classes", metavar="A,B,...", help="Report AP on only these classes, by name or id.")
@click.option(
    "--keep-best", is_flag=True, help="Keep the weights of the best AP on --val, not the final ones."
)
@options.overrides
@click.option("--move-outdated", is_flag=True, help="If RUN holds a different run, rename that to RUN.oldN.")
@click.option("--save-every", type=click.FloatRange(0), default=180, metavar="SECONDS", help="Between saves.")
@click.option(
    "--log-to",
    "trackers",
    type=click.Choice(["wandb", "mlflow"]),
    multiple=True,
    envvar="APTDET_LOG_TO",
    help="Send the metrics and the recipe there too. APTDET_LOG_TO does the same.",
)
@options.cache
@options.images
@options.device
@options.seed
@options.quiet
def train(**arguments: Any) -> None:
    """Train a detector on BOXES, which may be pseudo-labels or real ones.

    With --init, all weights come from that run, but for the class layers if the classes differ. A
    built-in recipe's [model] then gives way to the run's, and a different one of your own is refused.

    The default recipe is quick, or on a GPU quick-gpu, with -finetune for real labels. A run keeps the one
    that it began with, on any device. A batch that does not fit the GPU is accumulated from parts.

    The default recipes choose their scale from the sizes of the boxes, and learn large images in crops.
    With --unlabelled, the default for real labels goes on for some rounds of self-training: the detector
    labels those images, and learns its surest boxes beside BOXES.

    The photos of --val and their copies are left out of training. AP is reported eight times, and the
    last is that of the weights kept. With --keep-best it is the highest, which is optimistic.
    --val-classes gives a few-shot run's AP on its novel classes.

    A run is identified by its labels, images, recipe, seed and starting weights. The same command
    resumes an unfinished run, and does nothing to a finished one; a different run in RUN is refused. On
    SIGTERM, SIGUSR1 or Ctrl-C, training saves and exits with status 1.

    Under torchrun or srun, the processes share each step's batch with no further options. A batch
    smaller than their number is raised to it.

    --log-to follows that tool's own variables, such as WANDB_MODE, WANDB_PROJECT, MLFLOW_TRACKING_URI
    and MLFLOW_EXPERIMENT_NAME. A resumed run goes on under the same id.

    \b
    Examples:
      aptdet train stage0.h5 -o stage1
      aptdet train labels.json --init stage1 --unlabelled photos --val val.json -o tuned
      aptdet train stage0.h5 --detector fcos --set schedule.lr=3e-4 -o fcos1
      torchrun --nproc-per-node 8 -m aptdet_cli train stage0.h5 --recipe quick-large -o stage1
    """
    from aptdet_cli.errors import UserError
    from aptdet_cli.training.launcher import world_size
    from aptdet_cli.training.planning import Request, plan_run

    request = Request(**arguments)
    if request.epochs and request.steps:
        raise click.UsageError("give --epochs or --steps, not both")
    if request.init and request.model_of:
        raise click.UsageError("give --init or --model-of, not both")
    if (request.keep_best or request.val_classes) and not request.val:
        raise click.UsageError(f"{'--keep-best' if request.keep_best else '--val-classes'} needs --val")
    for name in request.trackers:
        if not find_spec(name):
            raise UserError(f"--log-to {name}: it is not installed; pip install 'aptdet[{name}]'")
    plan = plan_run(request) if world_size() == 1 else None  # most mistakes show before torch loads

    from aptdet_cli.training.job import train_run

    train_run(request, plan)
