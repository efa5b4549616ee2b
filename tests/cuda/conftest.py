import os
import subprocess
import sys

import pytest

import liverange
from liverange.frontends.dry_run import mock


@pytest.fixture(scope="session")
def mock_variables(tmp_path_factory):
    return mock.build(tmp_path_factory.mktemp("mock"))


@pytest.fixture
def on_mock(mock_variables, tmp_path):
    """Runs Python source on the bare mock in an empty folder, and gives what it printed.

    Keywords are variables of its environment, such as `DRY_GPU_BYTES`.
    """

    def run(source, **variables):
        (tmp_path / "script.py").write_text(source, "utf-8")
        given = {name: str(value) for name, value in variables.items()}
        done = subprocess.run(
            [sys.executable, "script.py"],
            cwd=tmp_path,
            env={"OMP_NUM_THREADS": "1", **os.environ, **mock_variables, **given},
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    return run


@pytest.fixture
def dry_run(tmp_path, monkeypatch, capsys):
    """Runs Python source under `liverange.dry_run`, as train.py in an empty folder.

    It gives the plan and what the script printed. A failed assertion in it is a `LiverangeError`.
    """
    monkeypatch.chdir(tmp_path)

    def run(source, *args, **options):
        (tmp_path / "train.py").write_text(source.lstrip("\n"), "utf-8")
        plan = liverange.dry_run("train.py", args, **options)
        return plan, capsys.readouterr().err

    return run
