from urllib.error import URLError

import pytest
import torch


@pytest.fixture(autouse=True)
def torch_cache(tmp_path, monkeypatch):
    """An empty torch cache that downloads nothing: tests put stand-in weights in it."""

    def offline(*_, **__):
        raise URLError("offline")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    (folder := tmp_path / "torch/hub/checkpoints").mkdir(parents=True)
    torch.manual_seed(0)
    return folder
