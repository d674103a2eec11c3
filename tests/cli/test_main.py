import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import ctx_tf
from ctx_tf.cli import flags
from ctx_tf.cli.main import main

ROOT = Path(__file__).parents[2]


def read_documented_commands(page):
    text = page.read_text(encoding="utf-8").replace("\\\n", " ")
    return [shlex.split(line, comments=True) for line in re.findall(r"^ctx-tf (--.*)", text, re.M)]


def test_help_lists_the_modes_without_importing_tensorflow():
    command = [sys.executable, "-X", "importtime", str(ROOT / "main.py"), "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(f"  {mode} " in result.stdout for mode in flags.MODES)
    assert "argparse" in result.stderr and "tensorflow" not in result.stderr


def test_preload_tensorflow_keeps_keras_3_out_of_training():
    script = (
        "import sys; from ctx_tf.cli.startup import preload_tensorflow; preload_tensorflow();"
        "import ctx_tf.training.train; sys.exit('keras' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "--mode"),
        ("--mode=fly", "invalid choice"),
        ("--mode=train --data=a", "needs --model_dir"),
        ("--mode=train --data= --model_dir=run", "--data is empty"),
        ("--mode=convert --data=a --output=b --epochs=3", "does not take --epochs"),
        ("--mode=convert --data=absent --output=records", "absent"),
        ("--mode=train --data=absent --model_dir=run", "absent does not exist"),
        ("--mode=train --data=. --model_dir=gs://bucket/run", "not a local path"),
        ("--mode=train --data=. --model_dir=run --experiment=yolo", "Unknown experiment yolo"),
        ("--mode=train --data=. --model_dir=run --params_override=a.b=1", "Unknown config key a.b"),
        ("--mode=train --data=. --model_dir=run --config_file=absent.yaml", "no such config file"),
        ("--mode=train --data=. --model_dir=run --epochs=0", "--epochs must be a number above 0"),
        ("--mode=train --data=. --model_dir=run --config_file=demo", "no .*(label|image)"),
        ("--mode=compare --model_dir=a --model_dir=b", "a holds no checkpoint"),
        ("--mode=serve --model_dir=run --port=0", "run holds no checkpoint"),
        ("--mode=train_and_eval --params_override=a.b=1", "Unknown config key a.b"),
        ("--mode=eval --model_dir=run", "run holds no checkpoint"),
        ("--mode=export --model_dir=. --output=served", "holds no checkpoint"),
        ("--mode=predict --model_dir=run --input=. --output=found", "no image"),
    ],
)
def test_main_reports_invalid_input_in_one_line_and_writes_nothing(
    arguments, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=f"^error: .*{message}") as exit_info:
        main(arguments.split())
    assert "\n" not in exit_info.value.code and not list(tmp_path.iterdir())


def test_parse_flags_accepts_the_documented_commands_of_every_mode():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    commands = [command for page in pages for command in read_documented_commands(page)]
    assert {flags.parse_flags(command)[0] for command in commands} == set(flags.MODES)


def test_version_prints_the_package_version(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["--version"])
    assert capsys.readouterr().out == f"ctx-tf {ctx_tf.__version__}\n"


def test_main_runs_the_commands_of_the_readme(scenes, tmp_path, monkeypatch, capsys):
    """As written, except that the detector is small, trains briefly and downloads nothing."""
    monkeypatch.chdir(tmp_path)
    Path("my_data").symlink_to(scenes.path.parent / "raw")
    Path("photos").symlink_to(scenes.path.parent / "raw" / "val")
    overrides = "trainer.train_steps=2,runtime.distribution_strategy=one_device"
    training_flags = ["--config_file=demo", "--context=none", f"--params_override={overrides}"]
    commands = read_documented_commands(ROOT / "README.md")
    for command in commands:
        is_training = command[0].startswith("--mode=train")
        main(command + training_flags * is_training)
    assert len(commands) >= 3 and "AP50" in capsys.readouterr().out
    assert len(list(Path("found", "drawn").glob("*.jpg"))) == 13


def test_main_prints_the_install_command_of_a_missing_model_garden(scenes, tmp_path):
    script = "import sys; sys.modules.update(official=None, orbit=None); import main; main.main()"
    arguments = ["--mode=train", f"--data={scenes.path}", f"--model_dir={tmp_path / 'run'}"]
    command = [sys.executable, "-c", script, *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1 and not (tmp_path / "run").exists()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    (garden,) = project["dependency-groups"]["garden"]
    assert re.fullmatch(f"error: .* pip install --no-deps {garden}\n", result.stderr)


@pytest.mark.parametrize("mode", ["convert --output=records", "train --model_dir=run"])
def test_main_reports_why_a_path_is_inaccessible(mode, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("loop").symlink_to("loop")
    with pytest.raises(SystemExit, match=r"^error: loop: .*symbolic links"):
        main(f"--mode={mode} --data=loop".split())
