"""How large an attention logit may be, and what it is logged as. The sizes are rules of thumb."""

LARGE_LOGIT = 100  # healthy small models stay under about 50
EXPLODED_CEILING = 200  # no healthy model that we have measured needs a higher bound
DIVERGED_LOGIT = 1000  # runs that diverge pass this
LOGIT_GROWTH = 2  # a pretrained model may come with large logits, so an explosion needs growth too

MAX_LOGIT = "attention/max_logit"
MAX_CENTERED_LOGIT = "attention/max_centred_logit"
INITIAL_LOGIT = "attention/initial_centred_logit"  # what the model came with
RESCUE_CEILING = "rescue/ceiling"


def has_exploded(peak: float, earlier: float) -> bool:
    return peak > max(LARGE_LOGIT, LOGIT_GROWTH * earlier)
