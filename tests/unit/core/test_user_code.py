"""Imports of the user's files."""

import sys

from nemo_like_aligner.common import import_object, import_plugins
from nemo_like_aligner.config.loader import read_plugins


def test_a_plugin_that_also_defines_an_environment_runs_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = tmp_path / "environment_plugin.py"
    path.write_text("print('imported')\nclass Environment: ...")
    import_plugins([str(path)])
    assert import_object(f"{path}:Environment") is sys.modules.pop("environment_plugin").Environment
    assert capsys.readouterr().out == "imported\n"


def test_a_plugin_without_brackets_is_read_so_that_validation_can_name_the_key():
    assert read_plugins(["plugins=simpo.py"]) == read_plugins(["plugins=[simpo.py]"]) == ["simpo.py"]
