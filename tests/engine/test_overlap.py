"""The weights are written while later layers are still being fitted, and those layers meet less text."""

import errno
import threading
import time
from dataclasses import replace

import pytest
import tiny
import torch

from qkconvert.data.selection import Selector
from qkconvert.engine import walk
from qkconvert.engine.converted_layers import ConvertedLayers
from qkconvert.formats import pretrained


def before_each_layer_is_kept(monkeypatch, call):
    keep = ConvertedLayers.add
    monkeypatch.setattr(ConvertedLayers, "add", lambda self, i, *parts: call(i) or keep(self, i, *parts))


def test_a_layer_reaches_the_disk_before_the_next_is_done(source_of, converted_of, out, monkeypatch):
    first_query = tiny.tensors(converted_of())["model.layers.0.self_attn.q_proj.weight"].numpy().tobytes()
    monkeypatch.setattr(pretrained, "SHARD_BYTES", 1)

    def wait_for_the_first(layer):
        deadline = time.monotonic() + 60
        while layer and not any(first_query in path.read_bytes() for path in out.parent.rglob("model-*")):
            assert time.monotonic() < deadline
            time.sleep(0.01)

    before_each_layer_is_kept(monkeypatch, wait_for_the_first)
    tiny.convert(source_of(), out)
    torch.testing.assert_close(tiny.tensors(out), tiny.tensors(converted_of()), atol=0, rtol=0)


def test_a_full_disk_stops_the_fit_and_leaves_no_thread(source_of, out, cli, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    fitted = []
    monkeypatch.setattr(pretrained, "_write", fail)
    before_each_layer_is_kept(monkeypatch, fitted.append)
    code, _, stderr = cli(source_of(), "--out", out, "--tokens", tiny.TOKENS)
    assert (code, "is full" in stderr, fitted, out.exists()) == (2, True, [0], False)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("qkconvert")]


def test_a_pass_that_starts_again_with_biases_leaves_none_of_its_shards(source_of, converted_of, out, monkeypatch):
    expected = tiny.tensors(converted_of(bias=True))
    monkeypatch.setattr(pretrained, "SHARD_BYTES", 1)
    assert tiny.convert(source_of(), out, max_kl=1e-9).added_bias
    assert len(list(out.glob("*.safetensors"))) == len(expected)
    torch.testing.assert_close(tiny.tensors(out), expected, atol=0, rtol=0)


def test_only_early_layers_meet_all_of_the_text_even_after_a_stop(tmp_path, monkeypatch):
    source, select = tiny.save(tmp_path / "source", num_hidden_layers=4), Selector.for_fit

    def converted(name, change):
        monkeypatch.setattr(Selector, "for_fit", lambda self: change(select(self)))
        tiny.convert(source, tmp_path / name)
        return tiny.tensors(tmp_path / name)

    def stop_once(layer):
        if layer in stops:
            stops.remove(layer)
            raise KeyboardInterrupt

    whole = converted("whole", lambda corpus: corpus)
    rest = converted("rest", lambda corpus: replace(corpus, windows=corpus.windows[1:]))
    stops = [2]
    monkeypatch.setattr(walk, "SECONDS_PER_BYTE_SAVED", 0)
    before_each_layer_is_kept(monkeypatch, stop_once)
    with pytest.raises(KeyboardInterrupt):
        converted("thinned", lambda corpus: replace(corpus, early_only=1))
    thinned = converted("thinned", lambda corpus: replace(corpus, early_only=1))
    for layer, expected in enumerate([whole, rest, rest, rest]):
        name = f"model.layers.{layer}.self_attn.k_proj.weight"
        assert not torch.allclose(whole[name], rest[name], atol=1e-2)
        torch.testing.assert_close(thinned[name], expected[name], atol=1e-3, rtol=0)
