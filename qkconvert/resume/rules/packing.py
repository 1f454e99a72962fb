"""How an optimizer stores what a rule needs as plain tensors of the parameter's shape."""

from ...formats.format import ParamState


class Packing:
    """This one stores them as they are. The others quantize or factor them."""

    def unpack(self, saved: ParamState) -> ParamState | None:
        """Return the state with plain tensors, or None if it is not stored in this way."""
        return saved

    def pack(self, entries: ParamState, like: ParamState) -> ParamState:
        """The way back. `like` is a saved state of the same optimizer, perhaps for a parameter of another shape."""
        return entries
