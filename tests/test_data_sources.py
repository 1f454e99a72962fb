import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from qkconvert.errors import InputError
from qkconvert.text.reading import read_rows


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
    write({"d/b/c.CSV": "text\nc1\nc2", "d/a.json": '["a1", "a2", "a3"]', "d/empty.txt": "", "d/z.md": "z1"})
    write({"d/.git/x.txt": "no", "d/README.md": "no", "d/state.json": "no", "d/load.py": "no"})
    Path("d/b/loop").symlink_to("..")
    assert list(read_rows("d")) == ["a1", "c1", "z1", "a2", "c2", "a3"]


def test_a_file_waits_while_too_many_are_open(monkeypatch):
    monkeypatch.setattr("qkconvert.text.reading.MAX_OPEN_FILES", 2)
    write({f"d/{name}.json": f'["{name}1", "{name}2"]' for name in "abc"})
    assert list(read_rows("d")) == ["a1", "b1", "a2", "b2", "c1", "c2"]


def test_rows_are_read_only_when_asked_for():
    write({"a.jsonl": '"first"\n{broken'})
    assert next(read_rows("a.jsonl")) == "first"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "empty name"),
        ("d", r"no data files, only others such as a\.xlsx"),
        ("trian.txt", r"no file or folder trian\.txt\. Did you mean 'train\.txt'"),
        ("d/train.jsonl", r"no file or folder d/train\.jsonl\."),
        ("x" * 5000, "too long"),
    ],
    ids=lambda value: value[:20],
)
def test_a_name_without_data(data, message):
    write({"d/a.xlsx": "", "d/README.md": "about", "train.txt": "text"})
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
    write({"d/a.json": '["a1", "a2"]', "d/b.csv": "text\nb1\nb2"})
    opened, real_open = [], Path.open
    monkeypatch.setattr(Path, "open", lambda *args: opened.append(real_open(*args)) or opened[-1])
    rows = read_rows("d")
    assert [next(rows), next(rows)] == ["a1", "b1"]
    rows.close()
    assert [file.closed for file in opened] == [True, True]
