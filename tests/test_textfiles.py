import random

import pytest

from kvlens import InputError
from kvlens.inputs.textfiles import read_text, write_atomically

TEXT = "Déjà vu, “quoted” – 5 €.\nA second line.\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_however_it_was_saved(tmp_path, encoding, line_end):
    (tmp_path / "p.txt").write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert read_text(tmp_path / "p.txt") == TEXT


@pytest.mark.parametrize(
    "data",
    [
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        b"%PDF-1.7\n",
        b"PK\x03\x04",
        bytes(100),
        random.Random(0).randbytes(5000),
    ],
)
def test_a_binary_file_is_refused(tmp_path, data):
    (tmp_path / "p.txt").write_bytes(data)
    with pytest.raises(InputError, match="not a plain text file"):
        read_text(tmp_path / "p.txt")


def test_a_failed_write_keeps_the_old_file(tmp_path):
    write_atomically(tmp_path / "run.json", "old")
    with pytest.raises(UnicodeEncodeError):
        write_atomically(tmp_path / "run.json", "\ud800")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
