import pytest


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
