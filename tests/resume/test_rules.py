"""What each rule makes of q's state, against the same rows under plain Adam and against the libraries' own code."""

import copy

import optimizers
import pytest
import resuming
import tiny
import torch
import transformers
from optimizers import Muon
from torch.optim import AdamW

import qkconvert
from qkconvert.data.images import select
from qkconvert.formats.format import CannotCarry, OptimizerState, TrainingState
from qkconvert.formats.pickles.reader import read_pickle
from qkconvert.formats.pickles.writer import write_pickle
from qkconvert.lazy import Lazy, map_leaves
from qkconvert.live.checks import check_patchable
from qkconvert.options import FitOptions
from qkconvert.resume.carry import StateConversion
from qkconvert.resume.param_mapping import ParamMapping
from qkconvert.resume.weight_copies import WeightCopies
from qkconvert.verbs.patch import fit

Q, GAIN = "model.layers.1.self_attn.q_proj.weight", "model.layers.1.self_attn.q_norm.weight"


class Rescue:
    """One conversion, to carry many states through."""

    def __init__(self, folder, family):
        self.folder, self.source = folder, tiny.model(family, hidden_size=128 if family == "llama" else 64)
        architecture = check_patchable(self.source, may_have_norms=False)
        options = FitOptions.checked(bias=False, max_logit=30, tokens=tiny.TOKENS)
        corpus = select(tiny.tokenizer(), architecture, options, list, None).for_fit()
        with torch.no_grad():
            fitted = fit(self.source, architecture, corpus, options, torch.device("cpu"), folder)
        self.converted, self.mapping = fitted.converted, ParamMapping(fitted.source, fitted.target)
        self.target = fitted.target.build().requires_grad_()
        self.target.load_state_dict({name: self.converted.tensors[name].load() for name in self.target.state_dict()})

    def stepped(self, script):
        """Its state comes from real gradients, and the weights stay as they are."""
        model = copy.deepcopy(self.source)
        optimizer = script(model)
        getattr(optimizer, "train", lambda: None)()
        for ids in tiny.IDS.view(-1, 1, 48):
            resuming.step(model, optimizer, ids)
            model.load_state_dict(self.source.state_dict())
        return model, optimizer

    def carried(self, optimizer, script):
        """Through a file, into the optimizer that the script builds for the converted model."""
        torch.save(optimizer.state_dict(), self.folder / "old.pt")
        carry = StateConversion(TrainingState([OptimizerState.of(read_pickle(self.folder / "old.pt"))]), self.mapping)
        write_pickle(carry.apply(self.converted).optimizers[0].state_dict(with_names=False), self.folder / "new.pt")
        new = script(self.target)
        new.load_state_dict(torch.load(self.folder / "new.pt"))
        self.outcome = carry.outcome
        return optimizers.states(self.target, new)

    def under_adam(self, model, first, second):
        """What becomes of these moments, by name, in plain AdamW. test_resume_live.py checks that against gradients."""
        adam = AdamW(model.parameters())
        for name, p in model.named_parameters():
            adam.state[p] = {"step": torch.tensor(4.0), "exp_avg": first[name], "exp_avg_sq": second[name]}
        return self.carried(adam, lambda model: AdamW(model.parameters()))


@pytest.fixture(scope="module")
def rescue(tmp_path_factory):
    return Rescue(tmp_path_factory.mktemp("llama"), "llama")


def assert_near(found, expected, share):
    """Row by row, since a sum over the whole tensor would hide the ballast's."""
    error, size = (found - expected).norm(dim=-1), expected.norm(dim=-1)
    assert (error <= share * size + 0.1 * share * size.mean()).all()


def column(states, key):
    return {name: state[key] for name, state in states.items()}


@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW32bit", "AdEMAMix8bit"])
def test_bitsandbytes_gets_adams_moments_in_its_own_code(rescue, kind):
    bnb = pytest.importorskip("bitsandbytes")

    def script(model):
        return getattr(bnb.optim, kind)(model.parameters())

    def moment(state, number):
        stored = state[f"state{number}"]
        if stored.dtype == torch.uint8:
            scales, code = state[f"absmax{number}"].flatten(), state[f"qmap{number}"]
            stored = bnb.functional.dequantize_blockwise(stored, absmax=scales, code=code, blocksize=256)
        return stored[0] if number == 1 and "AMix" in kind else stored

    model, optimizer = rescue.stepped(script)
    before, after = optimizers.states(model, optimizer), rescue.carried(optimizer, script)
    expected = rescue.under_adam(model, *({n: moment(s, number) for n, s in before.items()} for number in (1, 2)))
    optimizers.assert_untouched_kept(before, after)
    assert (after[Q]["state2"].dtype, after[GAIN]["state2"].dtype) == (before[Q]["state2"].dtype, torch.float32)
    for name in (Q, GAIN):
        assert_near(moment(after[name], 1), expected[name]["exp_avg"], 0.1)
        assert_near(moment(after[name], 2), expected[name]["exp_avg_sq"], 0.1)
        assert (moment(after[name], 2) > 0).all()


@pytest.mark.parametrize(("kind", "share"), [("AdamW8bit", 0.1), ("AdamWFp8", 0.1), ("AdamW4bit", None)])
def test_torchao_gets_adams_moments_in_its_own_tensors(rescue, kind, share):
    library = pytest.importorskip("torchao.optim")

    def script(model):
        return getattr(library, kind)(model.parameters())

    with torch.compiler.set_stance("force_eager"):
        model, optimizer = rescue.stepped(script)
    before, after = optimizers.states(model, optimizer), rescue.carried(optimizer, script)
    quantized = type(optimizer.state[model.get_parameter(Q)]["exp_avg"])
    assert quantized in {type(state["exp_avg"]) for state in torch.load(rescue.folder / "new.pt")["state"].values()}
    expected = rescue.under_adam(model, column(before, "exp_avg"), column(before, "exp_avg_sq"))
    optimizers.assert_untouched_kept(before, after)
    for key in ("exp_avg", "exp_avg_sq"):
        if share:
            assert_near(after[Q][key], expected[Q][key], share)
        else:  # 16 levels, so the most that a value can be off is set by its block's largest
            errors, blocks = (after[Q][key] - expected[Q][key]).view(-1, 128), expected[Q][key].view(-1, 128)
            assert (errors.abs().amax(1) <= 0.12 * blocks.abs().amax(1)).all()


@pytest.mark.parametrize("library", ["torch", "transformers"])
def test_adafactor_gets_the_means_of_adams_second_moment(rescue, library):
    def script(model):
        if library == "torch":
            return torch.optim.Adafactor(model.parameters())
        return transformers.Adafactor(model.parameters())

    def whole(state):
        rows, columns = (state.get(a, state.get(b)) for a, b in zip(keys["torch"], keys["transformers"], strict=True))
        if rows is None:
            return state.get("variance", state.get("exp_avg_sq"))
        return torch.outer(rows.flatten(), columns.flatten()) / rows.mean()

    keys = {"torch": ("row_var", "col_var"), "transformers": ("exp_avg_sq_row", "exp_avg_sq_col")}
    model, optimizer = rescue.stepped(script)
    before, after = optimizers.states(model, optimizer), rescue.carried(optimizer, script)
    seconds = {name: whole(state) for name, state in before.items()}
    expected = rescue.under_adam(model, seconds, seconds)[Q]["exp_avg_sq"]
    for key, dim in zip(keys[library], (1, 0), strict=True):
        assert after[Q][key].shape == before[Q][key].shape
        torch.testing.assert_close(after[Q][key].flatten(), expected.mean(dim), rtol=1e-3, atol=0)
    assert after[GAIN].keys() == before["model.norm.weight"].keys()
    assert (whole(after[GAIN]) > 0).all()


MOMENTA = {
    "Muon": (lambda model: Muon(optimizers.matrices(model)), "momentum_buffer"),
    "SGD": (lambda model: torch.optim.SGD(model.parameters(), momentum=0.9), "momentum_buffer"),
    "Lion": (optimizers.library("lion_pytorch", "Lion"), "exp_avg"),
    "bitsandbytes' Lion": (optimizers.library("bitsandbytes.optim", "Lion32bit"), "state1"),
}


@pytest.mark.parametrize("kind", MOMENTA)
def test_a_momentum_follows_as_adams_first_moment_does(rescue, kind):
    script, key = MOMENTA[kind]
    model, optimizer = rescue.stepped(script)
    after = rescue.carried(optimizer, script)
    momenta = dict(model.state_dict()) | column(optimizers.states(model, optimizer), key)
    assert torch.equal(after[Q][key], rescue.under_adam(model, momenta, momenta)[Q]["exp_avg"])
    assert GAIN not in after if kind == "Muon" else not after[GAIN][key].any()


def with_entries(**makers):
    """AdamW, whose state holds more. Each entry is made from its parameter."""

    def script(model):
        optimizer = AdamW(model.parameters())
        optimizer.register_step_post_hook(
            lambda *_: [
                optimizer.state[p].update({k: make(p) for k, make in makers.items()}) for p in model.parameters()
            ]
        )
        return optimizer

    return script


def test_no_copy_of_the_weights_brings_the_old_ones_back(rescue):
    """An exact copy, one that lags by a tenth, a Kahan term, and the same under keys that no rule knows."""
    script = with_entries(master_param=torch.clone, kahan_comp=lambda p: 1e-3 * torch.randn_like(p))
    _, optimizer = rescue.stepped(script)
    for p, state in optimizer.state.items():
        state.update(master_param=p.detach().clone(), mine=p.detach().clone(), slow=0.9 * p.detach())
        state.update(error=state["kahan_comp"].clone())
    after, new = rescue.carried(optimizer, script), rescue.target.state_dict()
    assert rescue.outcome.holds_weights
    for name in (Q, GAIN):
        assert torch.equal(after[name]["master_param"], new[name])
        assert torch.equal(after[name]["mine"], new[name])
        assert not after[name]["kahan_comp"].any()
        assert not after[name]["error"].any()
    assert_lags(after[Q]["slow"], rescue)
    assert torch.equal(after[GAIN]["slow"], new[GAIN])


def assert_lags(found, rescue):
    """For a copy that was 0.9 of the source's q. The ballast rows have no past, and the others keep their lag."""
    new_HdD = rescue.target.get_parameter(Q).detach().unflatten(0, (-1, 16))
    shares_d = torch.full([16], 0.9)
    shares_d[rescue.target.config.qk_norm_ballast[1]["q_channels"]] = 1
    torch.testing.assert_close(found.view_as(new_HdD), shares_d[:, None] * new_HdD, rtol=1e-4, atol=1e-5)


def test_schedule_frees_z_keeps_its_lag(rescue):
    script = optimizers.library("schedulefree", "AdamWScheduleFree")
    _, optimizer = rescue.stepped(script)
    for p, state in optimizer.state.items():
        state["z"] = 0.9 * p.detach()
    after = rescue.carried(optimizer, script)
    assert_lags(after[Q]["z"], rescue)
    assert torch.equal(after[GAIN]["z"], rescue.target.get_parameter(GAIN))
    assert (after[GAIN]["exp_avg_sq"] > 0).all()


@pytest.mark.parametrize(
    "script", [with_entries(left=lambda p: torch.eye(len(p))), lambda m: torch.optim.Rprop(m.parameters())]
)
def test_a_state_without_a_rule_restarts_only_q_and_k(rescue, script):
    model, optimizer = rescue.stepped(script)
    before, after = optimizers.states(model, optimizer), rescue.carried(optimizer, script)
    [restart] = rescue.outcome.restarts
    assert restart.names == [name for name in before if "q_proj" in name or "k_proj" in name]
    kept = {name: state for name, state in before.items() if name not in restart.names}
    torch.testing.assert_close(after, kept, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "value"), [(Q, torch.inf), ("lm_head.weight", torch.nan)])
def test_a_moment_that_is_not_finite_is_refused(rescue, name, value):
    model, optimizer = rescue.stepped(lambda model: AdamW(model.parameters()))
    optimizer.state[model.get_parameter(name)]["exp_avg_sq"][3, 5] = value
    with pytest.raises(qkconvert.InputError, match=f"{name} holds NaN or infinity.*earlier checkpoint"):
        rescue.carried(optimizer, None)
    with pytest.raises(qkconvert.InputError, match=f"{name} holds NaN or infinity"):
        qkconvert.patch(model, tiny.tokenizer(), optimizer=optimizer, tokens=tiny.TOKENS)
    assert model.config.model_type == "llama"


def copies_of(rescue, tree):
    copies = WeightCopies(map_leaves(tree, torch.Tensor, Lazy.of), rescue.mapping)
    return copies, map_leaves(copies.apply(rescue.converted), Lazy, lambda lazy: lazy.load())


def test_an_ema_by_name_or_by_position(rescue):
    lagging = {name: 0.9 * tensor for name, tensor in rescue.source.state_dict().items()}
    by_name = {f"ema.module.{name}": tensor for name, tensor in lagging.items()}
    by_name |= {f"online.{name}": tensor for name, tensor in rescue.source.state_dict().items()}
    copies, after = copies_of(rescue, {"named": by_name | {"step": 7}, "shadow": list(lagging.values())})
    assert (copies.count, copies.has_others) == (3, False)

    new = rescue.target.state_dict()
    assert after["named"].keys() == {"step", *(prefix + name for prefix in ("ema.module.", "online.") for name in new)}
    torch.testing.assert_close({name: after["named"][f"online.{name}"] for name in new}, dict(new), rtol=0, atol=0)
    torch.testing.assert_close(after["shadow"], [after["named"][f"ema.module.{name}"] for name in new], rtol=0, atol=0)
    assert_lags(after["named"][f"ema.module.{Q}"], rescue)
    assert torch.equal(after["named"]["ema.module.lm_head.weight"], lagging["lm_head.weight"])


def test_a_copy_that_cannot_be_placed_is_noticed(rescue):
    copies, _ = copies_of(rescue, {name.replace(".", ""): t for name, t in rescue.source.state_dict().items()})
    assert (copies.count, copies.has_others) == (0, True)


def test_what_an_optimizer_holds_beside_its_parameters_states(rescue):
    """A count of its own is kept, a list of slow weights is converted, and weights under unknown keys are refused."""
    model, optimizer = rescue.stepped(lambda model: AdamW(model.parameters()))
    saved = optimizer.state_dict() | {"slow": [0.9 * p.detach() for p in model.parameters()]}
    saved["state"]["k"] = 4

    def carried():
        state = TrainingState([OptimizerState.of(map_leaves(saved, torch.Tensor, Lazy.of))])
        return StateConversion(state, rescue.mapping).apply(rescue.converted).optimizers[0].state_dict(with_names=False)

    after = carried()
    assert after["state"]["k"] == 4
    assert_lags(after["slow"][list(rescue.target.state_dict()).index(Q)].load(), rescue)
    saved["slow"] = dict(enumerate(saved["slow"]))
    with pytest.raises(CannotCarry, match="may be their old weights"):
        carried()


def test_a_fused_projection_is_cut_in_every_entry(tmp_path):
    rescue, script = Rescue(tmp_path, "phi3"), optimizers.library("schedulefree", "AdamWScheduleFree")
    model, optimizer = rescue.stepped(script)
    before, after = optimizers.states(model, optimizer), rescue.carried(optimizer, script)
    fused, v = before["model.layers.0.self_attn.qkv_proj.weight"], after["model.layers.0.self_attn.v_proj.weight"]
    torch.testing.assert_close(v, {key: tensor[-32:] for key, tensor in fused.items()}, rtol=0, atol=0)
