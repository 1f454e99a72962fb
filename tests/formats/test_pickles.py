"""The reader and writer of torch.save files, against torch's own."""

import argparse
import collections
import enum
import errno
import inspect
import io
import os
import weakref
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint import filesystem

from qkconvert.errors import InputError
from qkconvert.formats.pickles.reader import PIECE_BYTES, read_pickle
from qkconvert.formats.pickles.writer import write_pickle
from qkconvert.lazy import Lazy, leaves, map_leaves


class Stage(enum.IntEnum):
    GRADIENTS = 2


class Tagged(torch.Tensor):
    pass


class History(list):
    pass


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def tensors():
    whole = torch.arange(24.0).view(4, 6)
    labelled = torch.ones(3)
    labelled.ds_numel = 3
    return {
        "whole": whole,
        "tied": whole.detach(),
        "rows": whole[1:3],
        "transposed": whole.T,
        "expanded": torch.tensor([1.5]).expand(3, 2),
        "step": torch.tensor(7.0),
        "empty": torch.empty(0, 3),
        "half": whole.bfloat16(),
        "mask": whole > 5,
        "parameter": torch.nn.Parameter(whole * 2),
        "labelled": labelled,
    }


@pytest.mark.parametrize("is_zip", [True, False])
def test_tensors_read_and_write_as_torch_does(tmp_path, is_zip):
    saved = tensors() | ({"newer dtype": torch.arange(4.0).to(torch.float8_e4m3fn)} if is_zip else {})
    torch.save(saved, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    read = read_pickle(tmp_path / "a.pt")
    assert read["tied"] is read["whole"]
    write_pickle(read, tmp_path / "b.pt")
    loaded = map_leaves(read, Lazy, lambda lazy: lazy.load())
    for found in (loaded, torch.load(tmp_path / "b.pt"), torch.load(tmp_path / "b.pt", mmap=True)):
        assert list(found) == list(saved)
        for name, tensor in saved.items():
            assert found[name].dtype == tensor.dtype
            assert torch.equal(found[name].float(), tensor.float()), name
    assert all(tensor.data_ptr() % 64 == 0 for tensor in found.values())
    assert zipfile.ZipFile(tmp_path / "b.pt").testzip() is None


def test_unknown_objects_come_back_unchanged_or_with_changed_fields(tmp_path):
    tagged = torch.arange(3.0).as_subclass(Tagged)
    tagged.scale = torch.tensor(2.0)
    arguments = argparse.Namespace(rate=0.1, stage=Stage.GRADIENTS)
    arguments.itself = arguments
    saved = {
        "arguments": arguments,
        "scaler": argparse.Namespace(scale=1024, window=1000),
        "numpy": np.random.RandomState(0).get_state(),
        "tagged": tagged,
        "others": [collections.Counter([3, 3]), History([1]), {"b", "a"}, b"\xff", b"", {Stage: torch.bfloat16}],
        "factory": collections.defaultdict(list, a=[1]),
    }
    torch.save(saved, tmp_path / "a.pt")
    read = read_pickle(tmp_path / "a.pt")
    assert read["arguments"].kind == "argparse.Namespace"
    assert read["arguments"].fields["stage"].args == (2,)
    assert read["tagged"].kind.endswith(".Tagged")
    read["scaler"] = read["scaler"].with_fields(scale=512)
    read["tagged"] = read["tagged"].with_fields(scale=Lazy.of(torch.tensor(4.0)))
    write_pickle(read, tmp_path / "b.pt")

    again = torch.load(tmp_path / "b.pt", weights_only=False)
    assert again["arguments"].itself is again["arguments"]
    assert again["arguments"].stage is Stage.GRADIENTS
    assert vars(again["scaler"]) == {"scale": 512, "window": 1000}
    assert np.array_equal(again["numpy"][1], saved["numpy"][1])
    assert (type(again["tagged"]), again["tagged"].tolist(), again["tagged"].scale) == (Tagged, [0, 1, 2], 4)
    assert again["others"] == saved["others"]
    assert list(map(type, again["others"])) == list(map(type, saved["others"]))
    assert (again["factory"].default_factory, again["factory"]) == (list, {"a": [1]})


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_runs_no_code(tmp_path, is_zip):
    torch.save({"state": Payload(tmp_path / "ran")}, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    read = read_pickle(tmp_path / "a.pt")
    write_pickle(read, tmp_path / "b.pt")
    assert read["state"].kind.endswith(".mkdir")
    assert not (tmp_path / "ran").exists()


def test_a_flat_tensor_is_cut_and_joined_in_small_pieces(tmp_path):
    flat = torch.arange(PIECE_BYTES, dtype=torch.float32)
    torch.save([flat], tmp_path / "a.pt")
    (stored,) = leaves(read_pickle(tmp_path / "a.pt"))
    joined = Lazy.concat([stored.flat(10, len(flat)), Lazy.of(torch.ones(2, 2).double()), stored.flat(0, 10)])
    expected = torch.cat([flat[10:], torch.ones(4), flat[:10]])
    assert max(piece.nbytes for piece in joined.pieces()) == PIECE_BYTES
    tail = joined.flat(len(expected) - 16, len(expected) - 4).reshape([3, 4])
    assert torch.equal(tail.load(), expected[-16:-4].view(3, 4))
    write_pickle(joined.to(torch.bfloat16), tmp_path / "b.pt")
    assert torch.equal(torch.load(tmp_path / "b.pt"), expected.bfloat16())


def test_the_bytes_depend_on_the_content_alone(tmp_path):
    word = "exp_avg"
    write_pickle([word, word, {"a", "b", "c"}, torch.ones(2)], tmp_path / "a.pt")
    write_pickle([word, "_".join(["exp", "avg"]), {"c", "b", "a"}, torch.ones(2)], tmp_path / "b.pt")
    assert (tmp_path / "a.pt").read_bytes() == (tmp_path / "b.pt").read_bytes()


def test_one_save_is_read_out_of_a_file_of_several(tmp_path):
    saves = [io.BytesIO() for _ in range(3)]
    for number, save in enumerate(saves):
        torch.save(torch.full([5], number), save)
    (tmp_path / "a").write_bytes(b"".join(save.getvalue() for save in saves))
    assert read_pickle(tmp_path / "a", saves[0].tell(), saves[1].tell()).load().tolist() == [1] * 5


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_cut_file_is_refused(tmp_path, is_zip):
    torch.save(tensors(), tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    whole = (tmp_path / "a.pt").read_bytes()
    for size in (0, 3, 100, len(whole) // 2, len(whole) - 1):
        (tmp_path / "a.pt").write_bytes(whole[:size])
        with pytest.raises(InputError, match=r"a\.pt is truncated or damaged"):
            read_pickle(tmp_path / "a.pt")


def test_a_file_that_is_saved_again_is_noticed(tmp_path):
    torch.save(torch.zeros(4), tmp_path / "a.pt")
    os.utime(tmp_path / "a.pt", (0, 0))
    stored = read_pickle(tmp_path / "a.pt")
    torch.save(torch.ones(4), tmp_path / "a.pt")
    with pytest.raises(InputError, match="changed while it was being read"):
        stored.load()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_explained(tmp_path):
    (tmp_path / "a.pt").symlink_to("/dev/full")
    with pytest.raises(InputError, match="is full") as caught:
        write_pickle(torch.zeros(2**16), tmp_path / "a.pt")
    assert caught.value.__cause__.errno == errno.ENOSPC


def test_computed_tensors_are_dropped_once_they_are_written(tmp_path):
    held, most = weakref.WeakSet(), []

    def compute(value):
        tensor = torch.full([1000], float(value))
        held.add(tensor.untyped_storage())
        most.append(len(held))
        return tensor

    write_pickle([Lazy((1000,), torch.float32, partial(compute, value)) for value in range(50)], tmp_path / "a.pt")
    assert [tensor[0] for tensor in torch.load(tmp_path / "a.pt")] == list(range(50))
    assert max(most) <= 2


def test_the_private_names_in_torchs_files():
    """checkpoint/pickles.py, checkpoint/sharded.py and their writers spell these. A failure says what has changed."""
    plain = ["storage", "storage_offset", "size", "stride", "requires_grad", "backward_hooks"]
    expected = {
        torch._utils._rebuild_tensor_v2: plain,
        torch._utils._rebuild_tensor_v3: [*plain, "dtype"],
        torch._utils._rebuild_parameter: ["data"],
        torch._tensor._rebuild_from_type_v2: ["func", "new_type", "args", "state"],
        filesystem._StorageInfo: ["relative_path", "offset", "length", "transform_descriptors"],
    }
    for function, names in expected.items():
        assert list(inspect.signature(function).parameters)[: len(names)] == names
