"""The `aptdet` program: finds the subcommand, runs it, and prints its failure as one line."""

import copy
import importlib
import os
import signal
import sys
import threading
import warnings
from typing import NoReturn

import click

from aptdet_cli import __version__
from aptdet_cli.errors import UserError

# In pipeline order. The summaries live here so that `aptdet --help` imports no command.
COMMANDS = {
    "featurize": "Turn images into self-supervised feature maps",
    "propose": "Find scored regions in feature maps",
    "cluster": "Group proposals into pseudo-classes",
    "train": "Train a detector on pseudo-labels or real ones",
    "relabel": "Make the next stage's labels with a trained detector",
    "gallery": "Write a page on which to name what was found",
    "name": "Turn named pseudo-classes into real labels",
    "predict": "Detect objects with a trained detector",
    "evaluate": "Score boxes against the truth",
    "subset": "Keep part of a labelled set",
    "convert": "Join shards, and translate between box formats",
    "show": "Draw boxes, or write an HTML report",
    "info": "Say what a file or run holds, and check it",
    "export": "Hand a run's weights to other tools",
    "probe": "Measure a run's backbone with a linear classifier",
    "tabulate": "Put several scores of `evaluate --json` in a table and a plot",
    "list": "Print the paths of the images that a command would read",
    "sample": "Compose a small labelled data set from bundled photos",
    "recipes": "List the training recipes, or print one",
    "init": "Copy the pipeline's Makefile and SLURM scripts into a folder",
}


def _guarded(command: click.Command) -> click.Command:
    def run(**params: object) -> object:
        from aptdet_cli.commands.overwriting import refuse_overwriting

        _set_up_pillow()
        refuse_overwriting(click.get_current_context())
        return command.callback and command.callback(**params)

    guarded = copy.copy(command)
    guarded.callback = run
    return guarded


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"aptdet_cli.commands.{cmd_name}")
        return _guarded(next(value for value in vars(module).values() if isinstance(value, click.Command)))

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__, prog_name="aptdet")
def aptdet() -> None:
    """Pretrain object detectors on unlabelled images, so that few labels go a long way.

    Commands read an argument or standard input, and write to -o FILE or standard output.

    \b
    Examples:
      aptdet featurize photos | aptdet propose | aptdet cluster -o stage0.h5
      aptdet train stage0.h5 -o stage1
    """


def _set_up_pillow() -> None:
    """For the program alone: a service that imports the package keeps its own settings."""
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = None  # it is below a phone's photo; files.images has its own limit
    warnings.filterwarnings("ignore", category=UserWarning, module="PIL")  # odd metadata, which we do not use


def fail(message: str, status: int) -> NoReturn:
    program = " ".join(["aptdet", *(word for word in sys.argv[1:2] if word in COMMANDS)])
    click.echo(f"{program}: {' '.join(message.splitlines())}", err=True)
    sys.exit(status)


def _repeat_lost_stop(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception that is raised in a finalizer, and h5py spends much time in those."""
    number = {KeyboardInterrupt: signal.SIGINT, SystemExit: signal.SIGTERM}.get(lost.exc_type)
    if number is None:
        sys.__unraisablehook__(lost)
    else:
        threading.Timer(0.01, os.kill, (os.getpid(), number)).start()


def main() -> None:
    # Idle OpenMP threads otherwise spin, on cores that other programs want. It is read when torch loads.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Unwind on SIGTERM as on Ctrl-C, so that unfinished outputs are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.unraisablehook = _repeat_lost_stop
    try:
        status = aptdet(prog_name="aptdet", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.UsageError as error:
        fail(f"{error.format_message().rstrip('.')}; see --help", 2)
    except click.Abort:
        fail("interrupted", 1)
    except UserError as error:
        fail(str(error), 1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit complains
        sys.exit(1)
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except MemoryError:
        fail("out of memory; ask for more, or split the input with --shard", 1)
    sys.exit(status)
