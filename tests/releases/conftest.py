import pytest

from truestep.storage.code import discovery
from truestep.storage.provenance import OwnEdits


@pytest.fixture(autouse=True)
def _as_if_committed(monkeypatch):
    """Edits to truestep that aren't committed yet would count as changed code for a stored run."""
    monkeypatch.setattr(discovery, "own_edits", OwnEdits)
