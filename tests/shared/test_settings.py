import argparse
from dataclasses import dataclass

import pytest

from kvrelay.shared.errors import StartupError
from kvrelay.shared.rpc.settings import token
from kvrelay.shared.settings import REQUIRED, add_flags, address, format_size, read_settings, setting, size, within


@dataclass(frozen=True, kw_only=True)
class Example:
    count: int = setting(3, "How many, in 100%.", parse=within(1, 10))
    share: float | None = setting(None, "A share.", parse=within(0, 1, float))
    limit: int = setting(1 << 30, "A size.", parse=size)
    peers: tuple[str, ...] = setting((), "Peers.", parse=address)
    mode: str = setting("a", "A mode.", choices=("a", "b"))
    fast: bool = setting(True, "A switch.")
    pin: int | None = setting(None, "A secret.", parse=within(0), secret=True)


def read(*arguments, cls=Example, **environ):
    parser = argparse.ArgumentParser()
    add_flags(parser, cls)
    assert parser.format_help()
    return read_settings(cls, parser.parse_args(arguments), environ)


def test_a_flag_beats_its_variable_which_beats_the_default():
    assert read().count == 3
    assert read(KVRELAY_COUNT="").count == 3
    assert read(KVRELAY_COUNT="4").count == 4
    assert read("--count", "5", KVRELAY_COUNT="4").count == 5


def test_switches():
    assert read("--no-fast").fast is False
    assert read(KVRELAY_FAST="0").fast is False
    assert read("--fast", KVRELAY_FAST="off").fast is True


def test_lists_take_commas_and_repeats():
    assert read("--peers", "a:1, b:2", "--peers", "[::1]:3").peers == ("a:1", "b:2", "[::1]:3")


@pytest.mark.parametrize(
    ("text", "expected"), [("512MB", 512_000_000), ("4GiB", 4 << 30), ("1.5 kib", 1536), ("77", 77), ("0", 0)]
)
def test_sizes(text, expected):
    assert size(text) == expected


@pytest.mark.parametrize(("value", "text"), [(0, "0 B"), (1023, "1023 B"), (1536, "1.5 KiB"), (5 << 40, "5 TiB")])
def test_sizes_for_people(value, text):
    assert format_size(value) == text


@pytest.mark.parametrize(
    ("flag", "text"),
    [
        ("--count", "0"),
        ("--count", "2.5"),
        ("--share", "nan"),
        ("--limit", "4G"),
        ("--limit", "-1"),
        ("--peers", "host"),
        ("--peers", "http://host:1"),
        ("--peers", "host:70000"),
        ("--mode", "c"),
    ],
)
def test_a_bad_value_is_named_with_its_origin(flag, text):
    with pytest.raises(StartupError, match=f"^{flag}: expected .*, got '{text}'"):
        read(f"{flag}={text}")
    variable = "KVRELAY_" + flag[2:].upper()
    with pytest.raises(StartupError, match=f"^{variable}: expected"):
        read(**{variable: text})


def test_a_required_setting():
    @dataclass(frozen=True)
    class Needy:
        name: str = setting(REQUIRED, "A name.")

    with pytest.raises(StartupError, match="--name is required"):
        read(cls=Needy)


def test_secrets_come_from_files_and_are_never_shown(tmp_path):
    file = tmp_path / "pin"
    file.write_text("\ufeff8421\r\n")
    assert read("--pin-file", str(file)).pin == read(KVRELAY_PIN_FILE=str(file)).pin == 8421
    assert read(KVRELAY_PIN="8421\n").pin == 8421
    assert "8421" not in repr(read("--pin", "8421"))
    with pytest.raises(StartupError) as refused:
        read("--pin", "hunter2")
    assert "hunter2" not in str(refused.value)


def test_a_missing_or_empty_secret_file_never_means_no_secret(tmp_path):
    with pytest.raises(StartupError, match="cannot read"):
        read("--pin-file", str(tmp_path / "pin"))
    (tmp_path / "pin").write_text("\n")
    with pytest.raises(StartupError, match="is empty"):
        read("--pin-file", str(tmp_path / "pin"))


@dataclass(frozen=True)
class Locked:
    keys: tuple[str, ...] = setting((), "Keys.", parse=token, secret=True)


@pytest.mark.parametrize(
    "arguments", [("--keys", ""), ("--keys", ","), ("--keys-file", ""), ("--keys", "a", "--keys-file", "more")]
)
def test_no_secret_flag_is_passed_over(arguments):
    with pytest.raises(StartupError, match="--keys"):
        read(*arguments, cls=Locked)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_may_have_comments_and_come_from_windows(tmp_path, encoding):
    (file := tmp_path / "keys").write_bytes("#keys\r\none # Zoë's, old\r\n\r\n  #retired\r\nt#o \r\n".encode(encoding))
    assert read("--keys-file", str(file), cls=Locked).keys == ("one", "t#o")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'# keys\nok\n"hunter2"\n', "line 3: expected a value without quotes"),
        (b"ok\nacme='hunter2'", "line 2: expected a value without quotes"),
        (b"ok\n\nhunter2 3\n", "line 3: expected printable ASCII"),
        (b"ok\nhunter2\xe9\n", "line 2 is not valid UTF-8"),
        (b"#hunter2\n", "only comments"),
    ],
)
def test_a_bad_key_file_names_the_line_and_not_the_key(tmp_path, content, words):
    (file := tmp_path / "keys").write_bytes(content)
    with pytest.raises(StartupError, match=words) as refused:
        read("--keys-file", str(file), cls=Locked)
    assert "hunter2" not in str(refused.value)
