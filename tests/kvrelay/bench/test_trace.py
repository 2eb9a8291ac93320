import gzip

import pytest

from kvrelay.bench.trace import TraceLine, read_trace
from kvrelay.shared.errors import StartupError

LINE = '{"timestamp": 5, "input_length": 600, "output_length": 7, "hash_ids": [0, 1]}'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_reads_files_as_editors_save_them_and_sorts_by_time(tmp_path, encoding):
    earlier = (
        '{"hash_ids": ["0", "f3"], "input_length": 3.0, "output_length": "2", "timestamp": 1.5, "note": "a\u2028b"}'
    )
    (path := tmp_path / "trace").write_bytes(f"{LINE}\r\n\r\n{earlier}".encode(encoding))
    assert read_trace(str(path)) == [TraceLine(1.5, 3, 2, [0, "f3"]), TraceLine(5, 600, 7, [0, 1])]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n", "no requests"),
        (f"{LINE}\n{LINE[:30]}".encode(), "line 2: expected one JSON object a line"),
        (f"[{LINE}]".encode(), "line 1: expected one JSON object a line"),
        (LINE.replace("600", "-1").encode(), "line 1: input_length"),
        (LINE.replace("600", "true").encode(), "line 1: input_length"),
        (LINE.replace("hash_ids", "ids").encode(), "line 1: hash_ids"),
        (gzip.compress(LINE.encode(), mtime=0), "unpack"),
    ],
)
def test_a_bad_trace_is_explained(tmp_path, data, message):
    (path := tmp_path / "trace").write_bytes(data)
    with pytest.raises(StartupError, match=message):
        read_trace(str(path))
