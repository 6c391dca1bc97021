import pytest

from ascend_patches.remote import traffic


@pytest.fixture(autouse=True)
def _short_watch(monkeypatch):
    monkeypatch.setattr(traffic, "WATCH", 0.1)
