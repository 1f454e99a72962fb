import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from qkconvert.data.reading import describe_files, read_rows
from qkconvert.errors import InputError


class DatasetNotFoundError(FileNotFoundError):
    pass


class Split(list):
    column_names = None


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """A stand-in for `datasets`, seen from an empty folder."""
    module = SimpleNamespace()
    monkeypatch.setitem(sys.modules, "datasets", module)
    monkeypatch.chdir(tmp_path)
    return module


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


def test_a_folder_takes_rows_from_its_data_files_in_turn():
    write({"d/b/c.JSON": '["c1", "c2"]', "d/a.json": '["a1", "a2", "a3"]', "d/empty.json": "", "d/z.json": '"z1"'})
    write({"d/.git/x.txt": "no", "d/README.md": "no", "d/state.json": "no", "d/load.py": "no"})
    Path("d/b/loop").symlink_to("..")
    assert list(read_rows("d")) == ["a1", "c1", "z1", "a2", "c2", "a3"]


def test_a_folder_is_read_as_the_kind_that_holds_most_of_its_bytes():
    write(
        {
            "d/a.jsonl": '"a long first row"',
            "d/b.jsonl": '"a long second row"',
            "d/stats.json": '{"rows": 2, "bytes": 37}',
        }
    )
    write({"d/logs/1.txt": "x", "d/logs/2.txt": "x", "d/logs/3.txt": "x"})
    assert list(read_rows("d")) == ["a long first row", "a long second row"]
    assert describe_files("d") == "2 .jsonl files (left out: 3 .txt, 1 .json)"


@pytest.mark.parametrize("name", ["README.md", "LICENSE", "photo.JPG", "a.idx", "cache/train-shuffle_index.npy"])
def test_what_is_never_data_does_not_outweigh_it(name):
    write({"d/a.md": "words", f"d/{name}": "x" * 99})
    assert (list(read_rows("d")), describe_files("d")) == (["words"], "1 .md file")


def test_a_folder_of_an_unknown_kind_is_not_read_by_its_index():
    write({"d/shard.00000.mds": "x" * 99, "d/index.json": '{"text": "no"}'})
    with pytest.raises(InputError, match=r"mostly \.mds files, such as shard\.00000\.mds.*\.jsonl.*\.npy"):
        next(read_rows("d"))


def test_a_broken_link_to_data_is_reported():
    write({"d/a.txt": "words"})
    Path("d/b.txt").symlink_to("gone")
    with pytest.raises(InputError, match=r"Can't read d/b\.txt"):
        next(read_rows("d"))


def test_what_was_read_is_described_without_a_path():
    write({"d/a.txt": "words"})
    assert (describe_files("d/a.txt"), describe_files("org/set")) == ("a.txt", None)


def test_a_file_waits_while_too_many_are_open(monkeypatch):
    monkeypatch.setattr("qkconvert.data.reading.MAX_OPEN_FILES", 2)
    write({f"d/{name}.json": f'["{name}1", "{name}2"]' for name in "abc"})
    assert list(read_rows("d")) == ["a1", "b1", "a2", "b2", "c1", "c2"]


def test_rows_are_read_only_when_asked_for():
    write({"a.jsonl": '"first"\n{broken'})
    assert next(read_rows("a.jsonl")) == "first"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "empty name"),
        ("d", "no data files"),
        ("trian.txt", r"no file or folder trian\.txt\. Did you mean 'train\.txt'"),
        ("d/train.jsonl", r"no file or folder d/train\.jsonl\."),
        ("x" * 5000, "too long|no file or folder x"),  # the second from Python 3.14
    ],
    ids=lambda value: value[:20],
)
def test_a_name_without_data(data, message):
    write({"d/README.md": "about", "train.txt": "text"})
    with pytest.raises(InputError, match=message):
        next(read_rows(data))


def test_a_forbidden_file(monkeypatch):
    def forbid(*args):
        raise PermissionError(13, "Permission denied")

    write({"a.txt": "text"})
    monkeypatch.setattr(Path, "open", forbid)
    with pytest.raises(InputError, match=r"Can't read a\.txt: Permission denied"):
        next(read_rows("a.txt"))


@pytest.mark.parametrize(("splits", "chosen"), [(["test", "train"], "train"), (["dev", "test"], "dev")])
def test_a_hub_dataset_streams_its_train_split_or_the_first(hub, splits, chosen):
    hub.load_dataset = lambda name, config, streaming: {
        split: Split([{"text": f"{name} {config} {streaming} {split}"}]) for split in splits
    }
    assert list(read_rows("org/set-v1.0:en")) == [f"org/set-v1.0 en True {chosen}"]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (DatasetNotFoundError("Dataset 'org/set' is a gated dataset on the Hub."), "is gated. Accept its terms"),
        (DatasetNotFoundError("Dataset 'org/set' doesn't exist on the Hub"), "no file, folder or Hub dataset"),
        (ConnectionError("Couldn't reach 'org/set' on the Hub"), "Hub can't be reached"),
        (
            ValueError("Config name is missing.\nPlease pick one among the available configs: ['en', 'fr']"),
            "'en', 'fr'",
        ),
        (ValueError("BuilderConfig 'de' not found. Available: ['en']"), "'en'. Write org/set:CONFIG"),
        (RuntimeError("Dataset scripts are no longer supported"), "org/set: Dataset scripts"),
    ],
)
def test_each_hub_failure_has_its_message(hub, error, message):
    def fail(*args, **kwargs):
        raise error

    hub.load_dataset = fail
    with pytest.raises(InputError, match=message):
        next(read_rows("org/set"))


def test_closing_the_rows_closes_every_file(monkeypatch):
    write({"d/a.json": '["a1", "a2"]', "d/b.json": '["b1", "b2"]'})
    opened, real_open = [], Path.open
    monkeypatch.setattr(Path, "open", lambda *args: opened.append(real_open(*args)) or opened[-1])
    rows = read_rows("d")
    assert [next(rows), next(rows)] == ["a1", "b1"]
    rows.close()
    assert [file.closed for file in opened] == [True, True]
