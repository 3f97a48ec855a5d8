"""Code is a library's for where it lies, not for what its folders are called."""

import pytest

from qdqlint.worker.capture.usercode import is_user_file


@pytest.mark.parametrize("folder", ["torch/hub", "huggingface/modules", "torchinductor_notes"])
def test_a_folder_that_is_named_like_a_cache_is_the_users(tmp_path, folder):
    assert is_user_file(str(tmp_path / folder / "model.py"))


@pytest.mark.parametrize(
    ("variable", "folder"), [("TORCH_HOME", "hub"), ("HF_HOME", "modules"), ("TORCHINDUCTOR_CACHE_DIR", "")]
)
def test_a_cache_is_a_librarys_wherever_the_script_puts_it(tmp_path, monkeypatch, variable, folder):
    assert is_user_file(str(tmp_path / "quantize.py"))
    monkeypatch.setenv(variable, str(tmp_path / "cache"))
    assert not is_user_file(str(tmp_path / "cache" / folder / "net" / "model.py"))
    assert is_user_file(str(tmp_path / "cache2" / folder / "model.py"))
