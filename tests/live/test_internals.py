"""Each private attribute that verbs/internals.py relies on, by name. A failure here says what a library has changed."""

import accelerate
import pytest
import tiny
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from qkconvert.live import internals


def test_attn_implementation_internal():
    model = tiny.model()
    model.set_attn_implementation("eager")
    assert internals.attention_kernel(model.config) == "eager"
    internals.set_attention_kernel(model.config, "absent")
    with pytest.raises(KeyError, match="absent"):
        tiny.logits(model)


def test_experts_implementation_internal():
    model = tiny.model("mixtral")
    model.set_experts_implementation("batched_mm")
    assert internals.experts_kernel(model.config) == "batched_mm"
    internals.set_experts_kernel(model.config, "absent")
    with pytest.raises(KeyError, match="absent"):
        tiny.logits(model)


@pytest.mark.parametrize(
    ("path", "table"),
    [("model.layers.0.self_attn", "_kernel_funcs"), ("", "_no_split_modules"), ("", "_tp_plan"), ("", "_ep_plan")],
)
def test_class_tables(path, table):
    module = tiny.model("mixtral").get_submodule(path)
    twin = tiny.model("qwen3_moe", **tiny.EXPERTS).get_submodule(path)
    if table == "_kernel_funcs":
        tiny.needs("transformers", "5.27", "attention may have no such table")
    internals.copy_class_tables(module, twin)
    assert vars(module)[table] is vars(twin)[table]


def test_weight_conversions(source_of):
    model = tiny.load(source_of("mixtral"))
    assert model._weight_conversions
    internals.forget_weight_conversions(model)
    assert not getattr(model, "_weight_conversions", None)


def test_hf_hook():
    linear = torch.nn.Linear(2, 2)
    assert not internals.is_offloaded(linear)
    assert internals.is_offloaded(accelerate.cpu_offload(linear, torch.device("cpu")))


def test_old_forward():
    module = accelerate.hooks.add_hook_to_module(torch.nn.Tanh(), accelerate.hooks.ModelHook())
    module.__class__ = torch.nn.Identity
    internals.rebind_hooked_forward(module)
    assert module(torch.tensor(5.0)) == 5


def test_modules_and_parameters():
    module = torch.nn.Linear(2, 2, bias=False)
    with pytest.raises(ZeroDivisionError), internals.restored_on_failure(module):
        module.bias, module.first = torch.nn.Parameter(torch.ones(2)), torch.nn.Tanh()
        internals.set_children(module, {"second": torch.nn.Tanh(), "first": module.first})
        assert list(dict(module.named_children())) == ["second", "first"]
        raise ZeroDivisionError
    assert module.bias is None
    assert not list(module.children())


def test_remove_autograd_hooks_comm_hooks_and_has_rebuilt_buckets():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        ddp, sizes = DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(2, 2)), static_graph=True), []

        def count(state, bucket):
            sizes.append(bucket.buffer().numel())
            future = torch.futures.Future()
            future.set_result(bucket.buffer())
            return future

        ddp.register_comm_hook(None, count)
        assert {"_comm_hooks", "_has_rebuilt_buckets", "_static_graph_delay_allreduce_enqueued"} <= vars(ddp).keys()
        ddp.module.append(torch.nn.Linear(2, 1))
        internals.rebuild_reducer(ddp)
        ddp(torch.ones(2)).sum().backward()
        assert sum(sizes) == 6 + 3
    finally:
        dist.destroy_process_group()
