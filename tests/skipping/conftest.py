import pytest

from qwen_vl_safe._skipping import hooks


@pytest.fixture
def ledger(monkeypatch, tmp_path):
    """Does as `run --skip-always --ledger` until the test ends. test_loops.py has the rule."""
    monkeypatch.setenv("QWEN_VL_SAFE_LEDGER", str(tmp_path / "ledger"))
    monkeypatch.setenv("QWEN_VL_SAFE_SKIP", "always")
    monkeypatch.setattr(hooks._Switch, "guards_every_loader", True)
    hooks.watch_loaders()
    return tmp_path / "ledger"
