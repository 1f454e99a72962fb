import io
import random

import pytest

from qkconvert.errors import InputError
from qkconvert.text.reading import decoding, read_rows

CHUNK_BYTES = 2**16
WESTERN = "Déjà vu, «\xa0été\xa0» – “Grüße” für 3 €. Päättää, ação, þúðí…\nsecond line\n"
CHINESE = "今天天气很好，我们一起去公园散步。\n他说：“上山吧。”\n"
RUSSIAN = "Сегодня хорошая погода, и мы идём гулять.\n"
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]


def decode(raw, name):
    return "".join(decoding.decode(io.BytesIO(raw), name))


@pytest.mark.parametrize("codec", UNICODE)
@pytest.mark.parametrize(
    "text", [WESTERN, CHINESE, RUSSIAN, "rank: 4", "“Where?”", "आपका प्रोजेक्ट आपके दर्शकों को", "BMW’s new car"]
)
def test_unicode_is_read_with_or_without_a_mark(text, codec):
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
        ("コンピュータ", "shift_jis"),
        ("오늘 날씨가 좋습니다", "euc_kr"),
        (RUSSIAN, "cp1251"),
        (RUSSIAN, "koi8_r"),
        ("Był piękny dzień, słońce świeciło, a książka leżała.", "cp1250"),
        ("Un café en été", "mac_roman"),
    ],
)
def test_other_legacy_encodings_are_refused(text, codec):
    with pytest.raises(InputError, match=r"f, line 2: .* Save it as UTF-8"):
        decode(f"title\n{text}".encode(codec), "f")


@pytest.mark.parametrize(("first", "second"), [("utf-8", "cp1252"), ("cp1252", "utf-8")])
def test_mixed_encodings_are_refused_at_their_line(first, second):
    with pytest.raises(InputError, match=r"line 40001: .*mixes"):
        decode(("café\n" * 40000).encode(first) + "café\n".encode(second), "f")


@pytest.mark.parametrize("raw", [random.Random(0).randbytes(4000), bytes(100), b"a" * CHUNK_BYTES + bytes(9000)])
def test_binary_is_refused(raw):
    with pytest.raises(InputError, match="binary"):
        decode(raw, "f")


def test_a_stray_zero_byte_does_not_make_text_utf16():
    text = "A line with a zero byte\0 in it.\n" + "a" * 2 * CHUNK_BYTES + "é"
    assert decode(text.encode(), "f") == text


POLISH = "Zażółć gęślą jaźń, bo są tu łąki.\n"


@pytest.mark.parametrize("line", [POLISH, RUSSIAN, "上山吧\n", "Ελληνικά\n", "très\n", "it’s\n", "şey\n", "😀\n"])
@pytest.mark.parametrize(("before", "after"), [(500, 0), (1, 1), (0, 1), (0, 500)])
@pytest.mark.parametrize("stray", [b"\xa0", b"\x92", b"caf\xe9"])
def test_a_stray_byte_in_utf8_is_refused_at_its_line(line, before, after, stray):
    with pytest.raises(InputError, match=f"line {before + 1}: .*mixes"):
        decode(line.encode() * before + stray + b"\n" + line.encode() * after, "f")


@pytest.mark.parametrize(
    "text",
    [
        "„Gruß“ für Jörg",
        "“CAFÉ” à\xa0«\xa0Paris\xa0»",
        "NESTLÉ® ± 5 µm",
        "“I love it, but I don’t see how you live there all alone.”",
    ],
)
def test_windows_1252_that_looks_like_utf8_in_places_is_read(text):
    assert decode(text.encode("cp1252"), "f") == text


@pytest.mark.parametrize(
    ("text", "codec"),
    [
        ("Včera večer jsme přijeli do města, kde nás čekal přítel. Dnes ráno jdeme společně k řece.\n", "cp1250"),
        ("Dün akşam şehre geldik ve arkadaşımız bizi karşıladı. Bugün birlikte dağa çıkacağız.\n", "cp1254"),
    ],
)
def test_a_code_page_close_to_windows_1252_is_refused(text, codec):
    with pytest.raises(InputError, match=r"line 1: .*Save it as UTF-8"):
        decode(text.encode(codec) * 3, "f")


def test_a_zero_byte_beside_accents_does_not_make_text_utf16():
    text = "text\nCafé noir\0\nThe ferry left\nBy noon\n"
    assert decode(text.encode(), "f") == text
