import pytest

from liverange.cli.main import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """The command line, in an empty folder: its exit status, its output and its errors."""
    monkeypatch.chdir(tmp_path)

    def call(*words):
        status = main([str(word) for word in words])
        return status, *(" ".join(text.split()) for text in capsys.readouterr())

    return call
