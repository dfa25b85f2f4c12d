"""The default recipe of make and submit.sh follows the device, and then stays with OUT."""

import pytest
from test_submit import project, submit  # noqa: F401 (a fixture)


def recipes(done):
    return [call.split("--recipe ")[1].split()[0] for call in done.calls if call.startswith("train")]


@pytest.mark.parametrize(("first", "later", "recipe"), [("yes", "", "quick-gpu"), ("", "yes", "quick")])
def test_the_first_run_decides(project, first, later, recipe):  # noqa: F811
    project.make("stage0")
    assert recipes(project.make("stage1", GPU=first)) == [recipe]
    assert project.make("stage1", GPU=later).calls == []
    assert recipes(project.make("pretrain", GPU=later)) == [recipe]
    assert recipes(project.make("stage1", "RECIPE=named", GPU=first)) == ["named"]


@pytest.mark.parametrize(("gpus", "recipe"), [(4, "quick-gpu"), (0, "quick")])
def test_the_chain_goes_by_its_jobs_gpus_and_not_by_the_login_nodes(project, gpus, recipe):  # noqa: F811
    queued = submit(project, f"OUT=out GPUS={gpus}", GPU="" if gpus else "yes")
    assert recipes(queued) == [recipe] * 2
    assert any(f"--encoder {recipe} " in call for call in queued.calls)  # its weights are fetched first
    assert project.make("pretrain", GPU="" if gpus else "yes").calls == []
