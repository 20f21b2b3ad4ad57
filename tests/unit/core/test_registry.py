import sys

import pytest

from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.common.registry import Registry


@pytest.fixture
def registry(tmp_path, monkeypatch):
    """Its built-in package has two modules that each register one entry."""
    (tmp_path / "colors").mkdir()
    (tmp_path / "colors/__init__.py").touch()
    for value, name in enumerate(["red", "blue"]):
        (tmp_path / f"colors/{name}.py").write_text(f"from colors import COLORS\nCOLORS.register({name!r}, {value})")
    monkeypatch.syspath_prepend(tmp_path)
    import colors

    colors.COLORS = Registry[int]("color", "colors")
    yield colors.COLORS
    for name in ("colors", "colors.red", "colors.blue"):
        sys.modules.pop(name, None)


def test_the_first_lookup_imports_the_builtin_entries(registry):
    registry.register("green", 2)
    assert "colors.red" not in sys.modules
    assert "red" in registry and "pink" not in registry
    assert registry.get("blue") == 1
    assert list(registry.get_all().items()) == [("blue", 1), ("green", 2), ("red", 0)]


def test_an_unknown_name_lists_the_known_names(registry):
    with pytest.raises(UserError, match="unknown color 'pink': use one of blue, red"):
        registry.get("pink")


def test_a_name_can_be_registered_again_only_with_an_equal_value(registry):
    registry.register("green", 2)
    registry.register("green", 2)
    with pytest.raises(UserError, match="color 'green' is registered twice"):
        registry.register("green", 3)
    assert registry.get("green") == 2


def test_a_conflict_with_a_builtin_entry_fails_every_lookup(registry):
    registry.register("red", 5)
    for _ in range(2):
        with pytest.raises(UserError, match="color 'red' is registered twice"):
            registry.get_all()
