from ctx_tf.configs.schema import backbone
from tools.generate_config_reference import PAGE_PATH, render_page


def test_configuration_page_is_current(monkeypatch):
    """If this fails, run `python -m tools.generate_config_reference`."""
    monkeypatch.setattr(backbone, "_REGISTERED_CONFIGS", {})
    assert PAGE_PATH.read_text(encoding="utf-8") == render_page()
