import os
import subprocess
import sys

SCRIPT = """
import logging, os, pathlib, sys
from ctx_tf.cli.native_log import redirect_native_log
with redirect_native_log(pathlib.Path(sys.argv[1])):
    os.write(2, b"from the core\\n")
    logging.getLogger("tensorflow").warning("from the library")
    print("from ctx-tf", file=sys.stderr)
"""


def test_redirect_native_log_moves_the_log_into_the_model_directory(tmp_path):
    (tmp_path / "model.json").touch()
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert result.stderr == "from ctx-tf\n"
    log = (tmp_path / "tensorflow.log").read_text()
    assert log == "from the core\nWARNING tensorflow: from the library\n"
    assert not list(tmp_path.glob("ctx-tf-*"))
