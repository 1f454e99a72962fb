"""Folders that `datasets` wrote with save_to_disk."""

import datasets
import pytest

from qkconvert.data.reading import describe_files, read_rows
from qkconvert.errors import InputError

TEXTS = [f"Row {number}" for number in range(6)]


def table(texts):
    return datasets.Dataset.from_dict({"text": texts, "score": [1.5] * len(texts)})


def test_a_dataset_is_read_in_order_without_its_cache_files(tmp_path):
    table(TEXTS).with_format("numpy").save_to_disk(tmp_path, num_shards=2)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": "stale"})
    before = sorted(tmp_path.iterdir())
    assert list(read_rows(str(tmp_path))) == TEXTS
    assert sorted(tmp_path.iterdir()) == before


def test_of_several_splits_only_train_is_read_unless_another_is_named(tmp_path):
    datasets.DatasetDict(test=table(["held"]), train=table(TEXTS)).save_to_disk(tmp_path)
    assert list(read_rows(str(tmp_path))) == TEXTS
    assert list(read_rows(str(tmp_path / "test"))) == ["held"]


def test_saved_datasets_in_a_folder_take_turns(tmp_path):
    table(TEXTS[:2]).save_to_disk(tmp_path / "a")
    table(TEXTS[2:3]).save_to_disk(tmp_path / "b")
    (tmp_path / "log.txt").write_text("done")
    assert list(read_rows(str(tmp_path))) == ["Row 0", "Row 2", "Row 1"]
    assert describe_files(str(tmp_path)) == "2 saved datasets (left out: 1 .txt)"


def test_a_missing_shard_is_refused(tmp_path):
    table(TEXTS).save_to_disk(tmp_path, num_shards=2)
    (tmp_path / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(InputError, match="data-00001-of-00002"):
        next(read_rows(str(tmp_path)))


def test_token_ids_win_over_the_text_beside_them(tmp_path):
    datasets.Dataset.from_dict({"input_ids": [[1, 2]], "text": ["a"]}).save_to_disk(tmp_path)
    assert [row.ids.tolist() for row in read_rows(str(tmp_path))] == [[1, 2]]
