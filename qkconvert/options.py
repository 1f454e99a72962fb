"""Frozen, validated options. Flags, keyword arguments and recipe files all fill these objects."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from .errors import InputError, did_you_mean

Style = Literal["qwen3", "per-head", "cosine", "full-width"]
Init = Literal["ballast", "rms", "ones"]
DataDtype = Literal["uint8", "uint16", "uint32", "int32", "int64"]
MaxLogit = float | Literal["auto", "none"] | None  # None cools only a model whose logits have exploded

MaxKl = float | Literal["none"] | None  # None is the usual limit, and "none" only measures
EXIT_BAD_INPUT, EXIT_CHECK_FAILED, EXIT_INTERRUPTED = 2, 3, 130
EXIT_RESTART = 75  # of a sharded run that has been rescued. It is EX_TEMPFAIL: "try again"
DEFAULT_EVERY = 50
DEFAULT_HEADROOM = 2.0
DEFAULT_MAX_KL = 0.05


def _not_a_bool(value: Any) -> Any:
    if isinstance(value, bool):  # YAML reads `yes` as true, which would count as 1
        raise ValueError("a number is needed")
    return value


Count = Annotated[int, BeforeValidator(_not_a_bool), Field(le=10**10)]
Number = Annotated[float, BeforeValidator(_not_a_bool), Field(allow_inf_nan=False)]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def checked(cls, origin: str = "", /, **values: Any) -> Self:
        """Build from a user's values, or say what is wrong with the first bad one."""
        try:
            return cls(**values)
        except ValidationError as error:
            problem = error.errors()[0]
            key = str(problem["loc"][0])
            if problem["type"] == "extra_forbidden":
                remedy = f"{did_you_mean(key, cls.model_fields)}The keys are {', '.join(cls.model_fields)}."
                raise InputError(f"{origin} has the unknown key '{key:.60}'.", remedy) from None
            where = f"{origin}: {key}" if origin else f"--{key.replace('_', '-')}"
            reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "It should")
            words = [
                other["ctx"]["expected"]
                for other in error.errors()[1:]
                if other["loc"][0] == key and other["type"] == "literal_error"
            ]
            reason += "".join(f", or {word}".replace("'", "") for word in words)
            hint = did_you_mean(str(problem["input"]), (*get_args(Style), *get_args(Init), "auto", "none"))
            raise InputError(f"{where} can't be {problem['input']!r:.60}.", f"{hint}{reason}.") from None


class TextOptions(Options):
    """What text to run, and the KL that is tolerated on it."""

    data: str | None = None
    data_dtype: DataDtype | None = None
    tokens: Annotated[Count, Field(ge=64)] | None = None
    seq_len: Annotated[Count, Field(ge=16)] | None = None
    max_kl: Annotated[Number, Field(ge=0)] | Literal["none"] | None = None

    @field_validator("data", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return value.__fspath__() if hasattr(value, "__fspath__") else value

    def limit(self, default: float) -> float | None:
        if self.max_kl == "none":
            return None
        return default if self.max_kl is None else self.max_kl


class FitOptions(TextOptions):
    style: Style = "qwen3"
    init: Init = "ballast"
    headroom: Annotated[Number, Field(ge=1, le=100)] = DEFAULT_HEADROOM
    max_logit: Annotated[Number, Field(ge=1)] | Literal["auto", "none"] | None = None
    bias: bool | None = None  # None takes it only if the check can't be passed without

    @field_validator("bias")
    @classmethod
    def _needs_ballast(cls, bias: bool | None, so_far: ValidationInfo) -> bool | None:
        if bias and so_far.data.get("init") != "ballast":
            raise ValueError("It serves only the ballast, so leave out this or --init")
        return bias

    @property
    def asks_for_cap(self) -> bool:
        """Whether there is something to do even for a model that has its norms."""
        return self.max_logit not in (None, "none")

    def limit(self, default: float) -> float | None:
        """`rms` and `ones` are asked for in the knowledge that they change the model."""
        return None if self.init != "ballast" and self.max_kl is None else super().limit(default)


class RescueOptions(Options):
    step: Annotated[Count, Field(ge=0)] | Literal["latest"] | None = None  # None is the latest before any damage
    learning_rate: Annotated[Number, Field(gt=0)] | Literal["auto"] | None = None


# What a run did if its recipe couldn't yet say.
BEFORE_THEIR_KEYS = {"optimizer": "adam", "train_biases": False, "spread_share": 0, "hold_ceiling": False}


class Recipe(Options):
    """How to heal. docs/reference/healing.md describes each key.

    Version 1 is frozen. Another default, or a new key that changes what a stored recipe does, makes version 2.
    """

    format_version: Literal[1] = 1
    tokens: Annotated[Count, Field(ge=64)] = 114_688
    seq_len: Annotated[Count, Field(ge=16)] = 256
    generated_share: Annotated[Number, Field(ge=0, le=1)] = 0
    attention_share: Annotated[Number, Field(ge=0, le=1)] = 0.97
    spread_share: Annotated[Number, Field(ge=0, le=1)] = 0.125
    batch_windows: Annotated[Count, Field(ge=1)] = 1
    micro_batch_windows: Annotated[Count, Field(ge=1)] = 1
    optimizer: Literal["muon", "adam"] = "muon"
    learning_rate: Annotated[Number, Field(gt=0, le=1)] | None = None  # by the model's width
    rank: Annotated[Count, Field(ge=1, le=1024)] = 64
    train_biases: bool = True
    hold_ceiling: bool = True
    gradient_checkpointing: bool = False
    evaluations: Annotated[Count, Field(ge=1)] = 1
    save_every: Annotated[Count, Field(ge=1)] = 16
    seed: Annotated[Count, Field(ge=0, le=2**31)] = 0

    def stated(self) -> dict[str, Any]:
        """The keys that weren't left to their defaults."""
        return self.model_dump(exclude_unset=True)

    @classmethod
    def as_run(cls, recorded: Any) -> Any:
        """The recipe that a run recorded, with every key."""
        return cls.model_validate(BEFORE_THEIR_KEYS | recorded) if isinstance(recorded, dict) else recorded
