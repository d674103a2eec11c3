from pathlib import Path

import pytest

from ctx_tf.configs import settings
from ctx_tf.utils.errors import UserError
from tests.utils.test_yaml_loading import build_nested_aliases


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_file_accepts_any_yaml_encoding(tmp_path, encoding):
    text = "# Größe\r\n\r\ntask:\r\n  losses:\r\n    l2_weight_decay: 1e-4\r\n"
    (tmp_path / "a=b.yml").write_bytes(text.encode(encoding))
    assert settings.read_file(tmp_path / "a=b.yml") == {"task.losses.l2_weight_decay": 1e-4}


def test_read_file_resolves_anchors_and_tuples(tmp_path):
    (tmp_path / "a.yaml").write_text("a: &size {size: !!python/tuple [1, 2.5e3]}\nb: *size")
    assert settings.read_file(tmp_path / "a.yaml") == {"a.size": [1, 2500], "b.size": [1, 2500]}


@pytest.mark.parametrize(
    "override",
    [
        "trainer.train_steps=5,task.model.input_size=[64,96]",
        " trainer.train_steps = 5, task.model.input_size=[64, 96], ",
        "{trainer: {train_steps: 5}, task: {model: {input_size: [64, 96]}}}",
        '{"trainer.train_steps": 5, "task.model.input_size": [64, 96]}',
        {"trainer": {"train_steps": 5}, "task.model.input_size": (64, 96)},
    ],
)
def test_parse_override_accepts_every_syntax(override):
    expected = {"trainer.train_steps": 5, "task.model.input_size": [64, 96]}
    assert settings.parse_override(override) == expected


def test_parse_override_reads_file_and_paths(tmp_path):
    (tmp_path / "a.yaml").write_text("trainer: {train_steps: 5}")
    assert settings.parse_override(str(tmp_path / "a.yaml")) == {"trainer.train_steps": 5}
    assert settings.parse_override({"key": Path("run")}) == {"key": "run"}
    with pytest.raises(UserError, match="Cannot parse --params_override=nonsense"):
        settings.parse_override("nonsense")


def test_nested_aliases_are_rejected_in_files_and_overrides(tmp_path):
    text = build_nested_aliases("[%s]")
    assert len(text) < 900
    (tmp_path / "aliases.yaml").write_text(text)
    with pytest.raises(UserError, match=r"aliases\.yaml: its aliases expand"):
        settings.read_file(tmp_path / "aliases.yaml")
    for override in (text, str(tmp_path / "aliases.yaml")):
        with pytest.raises(UserError, match="its aliases expand"):
            settings.parse_override(override)


def test_list_recipes_matches_docs():
    page = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text(encoding="utf-8")
    assert len(settings.list_recipes()) == 18
    assert [name for name in settings.list_recipes() if f"`{name}`" not in page] == []
