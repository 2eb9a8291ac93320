import pytest

from kvrelay.client.generate.prompt_file import read_rows

PROMPTS = ["Ça va?", "世界\u2028🌍", "{not JSON}"]
JSON_LINES = ['{"prompt": "Ça va?"}', '{"prompt": "世界\u2028🌍", "seed": null}', '"{not JSON}"']


@pytest.mark.parametrize("lines", [PROMPTS, JSON_LINES], ids=["text", "jsonl"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(lines, encoding, newline):
    text = newline.join(["", lines[0], " \t", lines[1] + " ", "\ufeff" + lines[2], "", ""])
    rows = read_rows(text.encode(encoding), "prompts", "auto")
    assert [(row.line, row.fields["prompt"]) for row in rows] == list(zip((2, 4, 5), PROMPTS, strict=True))


def test_an_array_or_indented_objects_are_read_too():
    for text in ('[\n {"prompt": "a"},\n {"token_ids": [1]}\n]', '{\n "prompt": "a"\n}\n{"token_ids": [1]}'):
        assert [row.fields for row in read_rows(text.encode(), "-", "auto")] == [{"prompt": "a"}, {"token_ids": [1]}]


def test_the_items_of_an_array_have_their_own_lines():
    rows = read_rows(b'[\n "a",\n {\n  "prompt": "b"\n },\n "c",\n]', "x.json", "auto")
    assert [(row.line, row.fields["prompt"]) for row in rows] == [(2, "a"), (3, "b"), (6, "c")]


def test_the_format_can_be_forced():
    assert read_rows(b'{"a": 1}', "x.jsonl", "text")[0].fields["prompt"] == '{"a": 1}'


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b" \r\n", "no prompts"),
        (b'"a"\r\n"caf\xe9"', "line 2 is not valid UTF-8"),
        (b'"a"\n\n{"prompt": "b"', "line 3 is not valid JSON"),
        (b'"a"\n5', "line 2 must be an object or a string"),
        (b'[\n"a",\n{"prompt": "b",}\n]', "line 3 is not valid JSON"),
        (b'[["a", "b"]]', "line 1 must be an object or a string"),
        (b'["a",\n"b"', "cut short"),
        (b"PK\x03\x04\x00\x00", "not a text file"),
    ],
)
def test_a_slip_is_reported_with_its_line(data, reason):
    with pytest.raises(ValueError, match=reason):
        read_rows(data, "x.jsonl", "auto")
