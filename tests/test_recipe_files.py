import pytest
from program import aptdet

from aptdet_cli.errors import UserError
from aptdet_cli.recipes import load_recipe, recipe_names
from aptdet_cli.recipes.schema import Schedule
from aptdet_cli.training.stepping import count_steps, learning_rate


@pytest.mark.parametrize("name", recipe_names())
def test_a_printed_recipe_reads_back_the_same(tmp_path, name):
    (tmp_path / "mine.toml").write_text(aptdet("recipes", name).stdout)
    assert load_recipe(str(tmp_path / "mine.toml")) == load_recipe(name)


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
        ("schedule.batch=1.5", "a whole number"),
        ("schedule.batch=0", "1 or more"),
        ("schedule.lr=nan", "finite schedule.lr"),
        ("schedule.optimizer=adam", "adamw or sgd"),
        ("augment.scale=[1]", "a list"),
        ("augment.mosaic=2", "from 0 to 1"),
        ("schedule.lr", "no value"),
    ],
)
def test_a_wrong_value_is_named(change, complaint):
    with pytest.raises(UserError, match=complaint):
        load_recipe("quick", [change])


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
