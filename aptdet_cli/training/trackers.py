"""Copies of the metrics for other tools: TensorBoard if installed, W&B and MLflow only when asked."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from aptdet_cli.formats.runs import Run, digest_of, dotted

Track = Callable[[dict[str, float], int], object]  # takes values and their step


@contextmanager
def tensorboard(run: Run, first_step: int) -> Iterator[Track]:
    from torch.utils.tensorboard import SummaryWriter

    with closing(SummaryWriter(run.folder / "tensorboard", purge_step=first_step)) as board:

        def track(values: dict[str, float], step: int) -> None:
            for name, value in values.items():
                board.add_scalar(name, value, step)

        yield track


@contextmanager
def weights_and_biases(run: Run, first_step: int) -> Iterator[Track]:
    import wandb

    project = os.environ.get("WANDB_PROJECT", "aptdet")
    with wandb.init(
        project=project, name=run.folder.name, id=_key(run), resume="allow", config=run.recipe, dir=run.folder
    ) as tracked:
        tracked.define_metric("*", step_metric="step")  # W&B's own count cannot go back, as a resume does
        yield lambda values, step: tracked.log(values | {"step": step})


@contextmanager
def mlflow(run: Run, first_step: int) -> Iterator[Track]:
    import mlflow

    if "MLFLOW_EXPERIMENT_ID" not in os.environ:
        mlflow.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", "aptdet"))
    begun = mlflow.search_runs(filter_string=f"tags.aptdet = '{_key(run)}'", output_format="list")
    run_id = begun[0].info.run_id if begun else None
    with mlflow.start_run(run_id, run_name=run.folder.name, tags={"aptdet": _key(run)}):
        mlflow.log_params(dotted(run.recipe))
        # In a file store, a metric "loss" cannot stand beside a folder "loss/".
        yield lambda values, step: mlflow.log_metrics({k.replace("/", "."): values[k] for k in values}, step)


def _key(run: Run) -> str:
    """The same for each attempt at a run, so that a resumed one goes on in the same chart."""
    return digest_of([str(run.folder.resolve()), run.identity])[:16]


TRACKERS = {"tensorboard": tensorboard, "wandb": weights_and_biases, "mlflow": mlflow}
