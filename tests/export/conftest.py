import logging

import pytest


@pytest.fixture(autouse=True)
def no_trace_log(monkeypatch):
    """Keep pytest's handlers from torch's trace log, which torch fills at length once it has any."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "addHandler", lambda handler: None)
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
