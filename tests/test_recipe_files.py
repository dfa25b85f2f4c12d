import json
import subprocess
import sys
from dataclasses import replace

import pytest
from program import aptdet

from aptdet_cli.detectors import with_all_options
from aptdet_cli.errors import UserError
from aptdet_cli.recipes import load_recipe, recipe_names
from aptdet_cli.recipes.schema import Schedule
from aptdet_cli.training.scheduler import count_steps, learning_rate


@pytest.mark.parametrize("name", recipe_names())
def test_a_printed_recipe_reads_back_the_same(tmp_path, name):
    printed, recipe = aptdet("recipes", name).stdout, load_recipe(name)
    assert all(" # " in line for line in printed.splitlines() if " = " in line)
    (tmp_path / "mine.toml").write_text(printed)
    model = replace(recipe.model, options=json.loads(json.dumps(with_all_options(recipe.model).options)))
    assert load_recipe(str(tmp_path / "mine.toml")) == replace(recipe, model=model)


def test_overrides_and_extends_change_only_what_they_name(tmp_path):
    (tmp_path / "base.toml").write_text('extends = "quick"\n[schedule]\nlr = 1')
    (tmp_path / "mine.toml").write_text('\ufeffextends = "base.toml"\r\n[schedule]\r\nbatch = 9\r\n')
    recipe = load_recipe(str(tmp_path / "mine.toml"), ["augment.scale=[1, 2]", "model.backbone=resnet18"])
    assert (recipe.schedule.lr, recipe.schedule.batch, recipe.augment.scale) == (1.0, 9, (1.0, 2.0))
    assert recipe.model.backbone == "resnet18"
    assert recipe.input == load_recipe("quick").input


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ("schedule.lrr=1", "unknown key schedule.lrr"),
        ("lr=1", "unknown key lr"),
        ("schedule.batch=1.5", "schedule.batch cannot be 1.5; it should be a valid integer"),
        ("schedule.batch=true", "schedule.batch cannot be true"),
        ("schedule.batch=0", "greater than or equal to 1"),
        ("schedule.lr=nan", "schedule.lr cannot be NaN; it should be a finite number"),
        ("schedule.optimizer=adam", "'muon' or 'sgd'"),
        ("augment.scale=[1]", "augment.scale cannot be .1.; it has too few items"),
        ("augment.scale=[2, 1]", "low, high"),
        ("augment.mosaic=2", "less than or equal to 1"),
        ("input.short_side=9999", "over input.long_side"),
        ("schedule.drops=[0.5]", "cosine decay has no schedule.drops"),
        ("model.options.dropout=1", "model.options.dropout cannot be 1;"),
        ("model.options.width=50", "model.options.width cannot be 50; it should be a multiple of"),
        ("model.options.depth=1", "unknown key model.options.depth; the keys there are .*width"),
        ("model.detector=yolo", "no such detector"),
        ("model=3", "model cannot be 3"),
        ("schedule.lr", "no value"),
    ],
)
def test_a_wrong_value_is_named(change, complaint):
    with pytest.raises(UserError, match=complaint) as refusal:
        with_all_options(load_recipe("quick", [change]).model)
    assert "\n" not in str(refusal.value)


def test_cosine_decay_inherits_no_drops():
    assert load_recipe("deformable-detr-coco", ["schedule.decay=cosine"]).schedule.drops == ()


def test_recipes_are_printed_and_runs_planned_without_torch():
    code = "import sys, aptdet_cli.detectors, aptdet_cli.training.planning; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_recipe_cannot_extend_itself(tmp_path):
    (tmp_path / "loop.toml").write_text('extends = "loop.toml"')
    with pytest.raises(UserError, match="extends itself"):
        load_recipe(str(tmp_path / "loop.toml"))


def test_the_length_follows_the_data_within_bounds():
    schedule = Schedule(batch=4, epochs=10, min_steps=100, max_steps=1000)
    assert [count_steps(schedule, images) for images in (10, 100, 10_000)] == [100, 250, 1000]


def test_the_rate_warms_up_and_drops():
    schedule = Schedule(lr=1.0, warmup_steps=3, drops=(0.8,))
    assert [learning_rate(schedule, step, 50) for step in (0, 3, 39, 40)] == [0.25, 1, 1, 0.1]
