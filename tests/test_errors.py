"""What an error's one line says of where it came from."""

import traceback

import pytest
from helpers import install

from acmekit.errors import user_place


@pytest.mark.parametrize("library", ["venv/lib/site-packages/lib.py", "local/lib/dist-packages/lib.py", "deps/lib.py"])
def test_an_error_inside_a_library_is_placed_in_the_users_file_that_called_it(library, tmp_path):
    install(tmp_path / "deps", "lib.py", "def solve(): ...")
    (tmp_path / "deps/damaged-1.0.dist-info").mkdir()
    (tmp_path / "deps/damaged-1.0.dist-info/RECORD").write_bytes(b"\xe9\0")
    frames = [(str(tmp_path / "env.py"), 3, "step", ""), (str(tmp_path / library), 9, "solve", "")]
    assert user_place(traceback.StackSummary.from_list(frames)) == f" ({tmp_path}/env.py, line 3)"
