"""Installed away from the checkout, shardline trains beside a user's own train.py and model.py."""

import os
import shutil
import site
import subprocess
import venv
from pathlib import Path

import pytest

from ..commands import SMALL, column, python_module

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_trains(workspace, tmp_path_factory, origin):
    source, environment = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("environment")
    generated = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, dirs_exist_ok=True, ignore=generated)
    if origin == "wheel":
        python_module("build", "--wheel", "--no-isolation", source)
        [requirement] = source.glob("dist/*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            subprocess.run(["git", *command.split()], cwd=source, check=True, capture_output=True)
        requirement = f"git+{source.as_uri()}"

    # Dependencies are borrowed by path. That does not run the hook of the editable install, so only the copy is seen.
    venv.create(environment)
    [packages] = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python = environment / "bin/python"
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    subprocess.run([python, "-m", "pip", "install", *options, requirement], check=True, capture_output=True)
    shutil.rmtree(source)

    for name in ("train", "model", "parallel"):
        (workspace / f"{name}.py").write_text("raise SystemExit('this belongs to the user')")
    clean = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    where = subprocess.check_output(
        [python, "-c", "import shardline.model as m; print(m.__file__)"], env=clean, text=True
    )
    assert where.startswith(str(packages))
    command = [environment / "bin/shardline", "train", *SMALL, "data.path=text.txt", "run.dir=run", "parallel.tp=2"]
    subprocess.run(command, env=clean, check=True)
    losses = column("run", "loss")
    assert losses[-1] < losses[0]
