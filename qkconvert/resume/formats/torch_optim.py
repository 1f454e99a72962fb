"""A torch optimizer's `state_dict`, saved by torch.save or by torch.distributed.checkpoint, as FSDP does."""

from pathlib import Path
from typing import Any

from ...checkpoint.lazy import read_pickle
from ...checkpoint.sharded import read_sharded
from ...checkpoint.training_state import CannotCarry, OptimizerState, TrainingState
from ...errors import InputError, first_line
from ..storage import write_pickle, write_sharded


class TorchSave:
    """A file such as optimizer.pt."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._had_names = False

    def read(self) -> TrainingState:
        saved = self._load_or_explain()
        try:
            optimizer = OptimizerState.of(saved)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CannotCarry(f"{self.path.name} is not the state of a torch optimizer") from error
        self._had_names = any(group.names is not None for group in optimizer.groups)
        return TrainingState([optimizer])

    def write(self, state: TrainingState, folder: Path) -> None:
        [optimizer] = state.optimizers
        self._save(optimizer.state_dict(with_names=self._had_names), folder / self.path.name)

    def _load(self) -> Any:
        return read_pickle(self.path)

    def _save(self, state_dict: dict[str, Any], path: Path) -> None:
        write_pickle(state_dict, path)

    def _load_or_explain(self) -> Any:
        name = self.path.name
        try:
            return self._load()
        except InputError as error:
            raise CannotCarry(f"{name} is incomplete or unsafe to load", str(error)) from error
        except Exception as error:  # unpickling can raise anything
            if "weights_only" in str(error):
                raise CannotCarry(f"{name} is damaged, or holds Python objects that are unsafe to load") from error
            cause = f"{name} is truncated or damaged ({first_line(error)})"
            raise CannotCarry(cause, "Restore the file, or convert an earlier checkpoint.") from error


class FsdpSharded(TorchSave):
    """A folder such as optimizer_0."""

    def _load(self) -> Any:
        return read_sharded(self.path).get("optimizer")

    def _save(self, state_dict: dict[str, Any], path: Path) -> None:
        write_sharded({"optimizer": state_dict}, path)
