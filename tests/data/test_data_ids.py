"""Token ids as --data: they reach the windows as they are."""

import json
import struct
import tracemalloc

import datasets
import numpy as np
import pytest
import tiny
import torch

import qkconvert
from qkconvert import InputError
from qkconvert.data.reading import read_rows
from qkconvert.data.reading.token_files import IdOptions
from qkconvert.data.selection import Selector
from qkconvert.options import FitOptions

RANDOM = np.random.default_rng(0)
ROWS = [RANDOM.integers(2, 264, length).tolist() for length in RANDOM.integers(20, 200, 60)]
STREAM = RANDOM.integers(2, 264, 256 * 64)
BLOCKS = STREAM.reshape(-1, 256).tolist()


def selector(data=None, batches=(), **options):
    return Selector(tiny.tokenizer(), tiny.architecture(), FitOptions(data=data, tokens=2048, **options), batches)


def own(windows):
    return [window.ids.tolist() for window in windows if window.kind == "data"]


def read(path, **options):
    return [row.ids.tolist() for row in read_rows(str(path), IdOptions(**{"row_length": 256} | options))]


def assert_are_the_first_rows(windows):
    *whole, last = own(windows)
    assert len(whole) > 10
    assert (whole, last) == (ROWS[: len(whole)], ROWS[len(whole)][: len(last)])


def megatron_index(lengths, code, itemsize):
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, len(lengths), len(lengths) + 1)
    offsets = np.cumsum([0, *lengths[:-1]]) * itemsize
    return header + np.int32(lengths).tobytes() + offsets.tobytes() + np.arange(len(lengths) + 1).tobytes()


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet", "saved", "saved/data-00000-of-00001.arrow"])
def test_each_row_is_a_window_with_nothing_added(tmp_path, form):
    table = datasets.Dataset.from_dict({"input_ids": ROWS, "labels": ROWS})
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, table)))
    (tmp_path / "a.csv").write_text("input_ids\n" + "".join(f'"{row}"\n' for row in ROWS))
    table.to_parquet(tmp_path / "a.parquet")
    table.save_to_disk(tmp_path / "saved")
    assert_are_the_first_rows(selector(tmp_path / (form if "saved" in form else f"a.{form}")).for_evaluation())


@pytest.mark.parametrize("form", ["left mask", "no mask", "position_ids", "seq_lengths", "lists"])
def test_a_batch_gives_its_rows_without_padding_or_packing(form):
    left = torch.tensor([[7] * (210 - len(row)) + row for row in ROWS])
    mask = torch.tensor([[0] * (210 - len(row)) + [1] * len(row) for row in ROWS])
    packed = torch.tensor([[i for row in ROWS for i in row]])
    batches = {
        "left mask": [{"input_ids": left, "attention_mask": mask}],
        "no mask": [torch.where(mask == 1, left, 1)],
        "position_ids": [{"input_ids": packed, "position_ids": torch.cat([torch.arange(len(r)) for r in ROWS])[None]}],
        "seq_lengths": [{"input_ids": packed[0].tolist(), "seq_lengths": list(map(len, ROWS))}],
        "lists": ROWS,
    }
    assert_are_the_first_rows(selector(batches=batches[form]).for_caps())


def test_padding_with_eos_keeps_the_eos_that_ends_the_row():
    assert own(selector(batches=[[5, 6, 1, 1, 1], [1, 5, 6, 1]]).for_evaluation()) == [[5, 6, 1], [1, 5, 6, 1]]


def test_the_fit_and_healing_take_other_ids_than_are_held_out(tmp_path):
    STREAM.astype("uint16").tofile(tmp_path / "a.bin")
    for corpus in (selector(tmp_path / "a.bin").for_fit(), selector(tmp_path / "a.bin").for_healing(2048, 256, 0)):
        fitted, held_out = ({BLOCKS.index(ids) for ids in own(part)} for part in (corpus.windows, corpus.held_out))
        assert (len(fitted), len(held_out), fitted & held_out) == (4, 8, set())
        assert {index // 16 for index in held_out} == {0, 1, 2, 3}
        assert corpus.used().tokens == 2048


def test_healing_packs_rows_into_whole_windows():
    corpus = selector(batches=ROWS).for_healing(2048, 64, 0)
    rest = [i for row in ROWS[len(own(corpus.held_out)) :] for i in row]
    assert own(corpus.windows) == np.reshape(rest[:1024], (16, 64)).tolist()


@pytest.mark.parametrize("name", ["a.bin", "a.NPY"])
@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64"])
@pytest.mark.parametrize("vocab_size", [65, 50_257])
def test_the_width_of_a_flat_file_is_told_from_its_bytes(tmp_path, name, dtype, vocab_size):
    ids = np.random.default_rng(1).zipf(1.2, (40, 256)) % vocab_size
    ids.astype(dtype).tofile(tmp_path / name)
    assert sorted(read(tmp_path / name, vocab_size=vocab_size)) == sorted(ids.tolist())


def test_arrays_and_headers_state_their_own_type(tmp_path):
    np.save(tmp_path / "flat.npy", STREAM.astype(">i4"))
    np.save(tmp_path / "rows.npy", np.asfortranarray(STREAM.reshape(-1, 256)))
    header = np.int32([20240520, 1, len(STREAM), *[0] * 253])
    (tmp_path / "llmc.bin").write_bytes(header.tobytes() + STREAM.astype("uint16").tobytes())
    for name in ("flat.npy", "rows.npy", "llmc.bin"):
        assert sorted(read(tmp_path / name)) == sorted(BLOCKS)


@pytest.mark.parametrize("name", ["text_document.bin", "text_document.idx", "text_document", "."])
def test_megatrons_index_gives_the_width(tmp_path, name):
    np.int32([3, 0, 2, 1, 5, 4]).tofile(tmp_path / "text_document.bin")
    (tmp_path / "text_document.idx").write_bytes(megatron_index([2, 4], code=4, itemsize=4))
    assert read(tmp_path / name) == [[3, 0, 2, 1, 5, 4]]
    np.int32([3, 0, 2, 1]).tofile(tmp_path / "text_document.bin")
    with pytest.raises(InputError, match=r"has 16 bytes, but text_document\.idx describes 24"):
        read(tmp_path / name)


@pytest.mark.parametrize("suffix", [".bin", ".ds"])
def test_the_notes_beside_ids_are_not_data(tmp_path, suffix):
    STREAM.astype("uint16").tofile(tmp_path / f"train{suffix}")
    (tmp_path / "meta.json").write_text('{"text": "about"}')
    np.save(tmp_path / "lengths.npy", np.arange(9))
    assert sorted(read(tmp_path)) == sorted(BLOCKS)
    assert selector(tmp_path).for_fit().used().files == f"1 {suffix} file (left out: 1 .npy, 1 .json)"


def test_megatrons_prefix_names_the_pair_and_not_its_cache(tmp_path):
    np.int32([3, 0, 2, 1, 5, 4]).tofile(tmp_path / "text_document.bin")
    (tmp_path / "text_document.idx").write_bytes(megatron_index([2, 4], code=4, itemsize=4))
    (tmp_path / "text_document").mkdir()
    (tmp_path / "text_document/description.txt").write_text("cached")
    assert read(tmp_path / "text_document") == [[3, 0, 2, 1, 5, 4]]


def test_a_huge_file_is_sampled_in_little_memory(tmp_path):
    sparse = np.memmap(tmp_path / "a.bin", "uint16", "w+", shape=2**31)
    sparse[: len(STREAM)] = STREAM
    tracemalloc.start()
    try:
        first = next(read_rows(str(tmp_path / "a.bin"), IdOptions("uint16", 256)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert first.ids.tolist() == BLOCKS[0]
    assert peak < 50_000_000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", np.uint16([*STREAM, 264]).tobytes(), "id 264 is outside the model's vocabulary of 264"),
        ("a.bin", np.uint32([*STREAM, 2**16 + 5]).tobytes(), "id 65541 is outside"),
        ("a.bin", np.uint32(STREAM).tobytes()[:-2], "not a whole number of uint32"),
        ("a.bin", np.uint16([9, 1, 2, 0] * 999).tobytes(), "can't be told.*--data-dtype"),
        ("a.bin", b"Plain words. " * 400, "looks like text"),
        ("a.bin", b"PK\x03\x04" + bytes(99), "torch.save"),
        ("a.bin.gz", b"\x1f\x8b", "Unpack it"),
        ("a.npy", b"\x93NUMPY\x01\x00", "can't be read as an array"),
        ("a.jsonl", b'{"input_ids": [5, 6]}\n{"input_ids": [5, -100]}', "line 2: the token id -100"),
        ("a.jsonl", b'{"input_ids": [5.5, 6]}', "line 1: input_ids is"),
        ("a.jsonl", b'{"input_ids": [5, 6], "attention_mask": [1]}', "attention_mask has 1"),
        ("a.jsonl", b'{"input_ids": [5, 6]}\n{"text": "a"}', "mixes token ids with text"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_ids_are_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        selector(tmp_path / name).for_evaluation()


def test_floats_and_pickles_are_no_ids(tmp_path):
    for array, message in ((np.ones(9), "holds float64"), (np.array([[1], [2, 3]], object), "can't be read")):
        np.save(tmp_path / "a.npy", array)
        with pytest.raises(InputError, match=message):
            read(tmp_path / "a.npy")


def test_uint16_is_too_narrow_for_a_large_vocabulary_unless_it_is_stated(tmp_path):
    STREAM.astype("uint16").tofile(tmp_path / "a.bin")
    with pytest.raises(InputError, match=r"too narrow.*--data-dtype uint16"):
        read(tmp_path / "a.bin", vocab_size=128_256)
    assert read(tmp_path / "a.bin", vocab_size=128_256, dtype="uint16")[0] == BLOCKS[0]


@pytest.mark.parametrize(
    ("stored", "stated"), [("uint32", "uint16"), ("int64", "uint16"), ("int64", "int32"), ("uint16", "uint8")]
)
def test_a_stated_type_that_is_narrower_than_the_files_is_refused(tmp_path, stored, stated):
    np.random.default_rng(0).integers(2, 250, 4000).astype(stored).tofile(tmp_path / "a.bin")
    with pytest.raises(InputError, match=f"Give --data-dtype {stored}"):
        read(tmp_path / "a.bin", dtype=stated)
    assert read(tmp_path / "a.bin", dtype=stored)


def test_every_verb_takes_the_flag_that_settles_the_width(source_of, converted_of, tmp_path, out, cli, refused):
    (STREAM % 14 + 2).astype("uint16").tofile(data := tmp_path / "a.bin")
    for command in (
        [source_of(), "--out", out, "--heal", "--dry-run"],
        ["heal", converted_of(), "--out", out, "--dry-run"],
        ["verify", source_of(), converted_of(), "--tokens", 256, "--max-kl", 9],
        ["inspect", source_of(), "--tokens", 64, "--seq-len", 256],
    ):
        assert "--data-dtype" in refused(*command, "--data", data)
        assert cli(*command, "--data", data, "--data-dtype", "uint16")[0] == 0


def test_verify_gives_the_kl_that_transformers_gives_on_the_same_rows(source_of, converted_of, tmp_path):
    rows = torch.tensor(BLOCKS[:4])[:, :64]
    np.save(tmp_path / "a.npy", rows.numpy())
    checked = qkconvert.verify(source_of(), converted_of(), data=tmp_path / "a.npy")
    expected = tiny.kl(tiny.load(source_of()), tiny.load(converted_of()), rows)
    assert checked.kl_by_kind["data"] == pytest.approx(expected, rel=0.03)
