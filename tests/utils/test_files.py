import errno

import pytest

from ctx_tf.utils.files import write_atomically


def test_write_atomically_names_the_file_of_a_failed_write_and_keeps_the_old_one(tmp_path):
    target = tmp_path / "metrics.json"
    target.write_text("old")
    with pytest.raises(OSError, match=r"metrics\.json"), write_atomically(target) as stage:
        stage.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
