import re

from agent.config.upgrade import UpgradeSettings


def test_default_models_are_downloaded_at_pinned_revisions(monkeypatch):
    from agent.llm.local import LocalGenerator

    references = []
    monkeypatch.setattr("agent.llm.local.download_model", references.append)
    LocalGenerator(UpgradeSettings()).prepare_models()
    assert [bool(re.fullmatch("[0-9a-f]{40}", reference.revision)) for reference in references] == [True, True]
