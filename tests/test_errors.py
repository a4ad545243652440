"""What an error's one line says of where it came from."""

import traceback

import pytest

from acmekit.errors import user_place


@pytest.mark.parametrize("library", ["venv/lib/site-packages/lib.py", "local/lib/dist-packages/lib.py", "deps/lib.py"])
def test_an_error_inside_a_library_is_placed_in_the_users_file_that_called_it(library, tmp_path):
    (tmp_path / "deps/lib-1.0.dist-info").mkdir(parents=True)
    (tmp_path / "deps/lib-1.0.dist-info/RECORD").write_text("lib.py,sha256=abc,12\n")
    frames = [(str(tmp_path / "env.py"), 3, "step", ""), (str(tmp_path / library), 9, "solve", "")]
    assert user_place(traceback.StackSummary.from_list(frames)) == f" ({tmp_path}/env.py, line 3)"
