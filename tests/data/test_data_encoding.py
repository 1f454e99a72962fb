import io
import random

import pytest

from qkconvert.data.reading import decoding, read_rows
from qkconvert.errors import InputError

CHUNK_BYTES = 2**16
WESTERN = "Déjà vu, «\xa0été\xa0» – “Grüße” für 3 €. Päättää, ação, þúðí…\nsecond line\n"
CHINESE = "今天天气很好，我们一起去公园散步。\n他说：“上山吧。”\n"
RUSSIAN = "Сегодня хорошая погода, и мы идём гулять.\n"
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]


def decode(raw, name):
    return "".join(decoding.decode(io.BytesIO(raw), name))


@pytest.mark.parametrize("codec", UNICODE)
@pytest.mark.parametrize(
    "text", [WESTERN, CHINESE, RUSSIAN, "rank: 4", "“Where?” she asked.\n", "आपका प्रोजेक्ट आपके दर्शकों को", "BMW’s new car"]
)
def test_unicode_is_read_with_or_without_a_mark(text, codec):
    text = f"{text}\n" * 9
    assert decode(text.encode(codec), "f") == text


@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_line_endings_are_normalized_across_chunks(ending, tmp_path):
    text = "a" * (CHUNK_BYTES - 1) + "\nb\n"
    (tmp_path / "a.txt").write_bytes(text.replace("\n", ending).encode())
    assert "".join(read_rows(str(tmp_path / "a.txt"))) == text


@pytest.mark.parametrize("codec", ["cp1252", "utf-8"])
@pytest.mark.parametrize("ascii_length", [0, CHUNK_BYTES - 1, 3 * CHUNK_BYTES])
@pytest.mark.parametrize("tail", [WESTERN, "é"])
def test_the_first_accent_may_come_late(codec, ascii_length, tail):
    text = "a" * ascii_length + tail
    assert decode(text.encode(codec), "f") == text


@pytest.mark.parametrize(
    ("text", "codec"),
    [
        (CHINESE, "gbk"),
        ("今天天氣很好，我們一起去公園散步。", "big5"),
        ("こんにちは、今日はいい天気ですね", "shift_jis"),
        ("오늘 날씨가 좋습니다", "euc_kr"),
        (RUSSIAN, "cp1251"),
        (RUSSIAN, "koi8_r"),
    ],
)
def test_other_legacy_encodings_are_refused(text, codec):
    with pytest.raises(InputError, match="not Unicode or Windows-1252"):
        decode(f"{text}\n".encode(codec) * 300, "f")


def test_an_encoding_that_changes_is_refused_at_its_line():
    with pytest.raises(InputError, match=r"line 40001: .*mixes"):
        decode(("café\n" * 40000).encode() + "café\n".encode("cp1252"), "f")


def test_binary_is_refused():
    with pytest.raises(InputError, match="binary"):
        decode(random.Random(0).randbytes(4000), "f")


@pytest.mark.parametrize("codec", ["utf-8", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("shift", range(12))
def test_a_sample_may_end_inside_a_character(codec, shift):
    text = "é" + "a" * shift + "今天天气很好，我们一起去公园散步 🙂\n" * 4000
    assert decode(text.encode(codec), "f") == text


def test_utf8_wins_over_windows_1252_that_fits_as_well():
    text = "The explanation lies in the shape of the molecule. Each H₂O unit has an oxygen atom, and two of hydrogen.\n"
    assert decode(text.encode(), "f") == text


def test_a_charset_that_the_text_mentions_is_not_its_own():
    text = '<meta charset="windows-1252"> is wrong for this café.\n' * 9
    assert decode(text.encode(), "f") == text


def test_a_stray_zero_byte_does_not_make_text_utf16():
    text = "A line with a zero byte\0 in it.\n" + "a" * 2 * CHUNK_BYTES + "é"
    assert decode(text.encode(), "f") == text


POLISH = "Zażółć gęślą jaźń, bo są tu łąki.\n"


@pytest.mark.parametrize("line", [POLISH, RUSSIAN, "上山吧\n", "Ελληνικά\n", "it’s\n", "şey\n", "😀\n"])
@pytest.mark.parametrize("stray", [b"\xa0", b"\x92", b"caf\xe9"])
def test_a_stray_byte_in_utf8_is_refused(line, stray):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        decode(line.encode() * 300 + stray + b"\n" + line.encode() * 300, "f")


@pytest.mark.parametrize(
    "text",
    [
        "„Gruß“ für Jörg",
        "“CAFÉ” à\xa0«\xa0Paris\xa0»",
        "NESTLÉ® ± 5 µm",
        "Hyvää päivää, tänään on kaunis sää ja lähdemme kävelylle. Äiti päättää.",
        "“I love it, but I don’t see how you live there all alone.”",
    ],
)
def test_windows_1252_that_looks_like_utf8_in_places_is_read(text):
    assert decode(text.encode("cp1252"), "f") == text


def test_a_zero_byte_beside_accents_does_not_make_text_utf16():
    text = "text\nCafé noir\0\n" + "The ferry left before dawn.\n" * 300
    assert decode(text.encode(), "f") == text
