"""Make a tokenizer.model again from the tokenizer. Trainers don't save that file, and llama.cpp needs it."""

import json
import re
from typing import Any

from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

from ..checkpoint.tokenizer_probes import probe_texts

SENTENCEPIECE_FILE = "tokenizer.model"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def rebuild_sentencepiece(tokenizer: Any) -> bytes | None:
    """The file's bytes, or None unless SentencePiece itself gives the tokenizer's ids from them."""
    content = _model_of(tokenizer).SerializeToString()
    try:
        processor = SentencePieceProcessor(model_proto=content)
    except RuntimeError:  # such as for a lack of an unknown token
        return None
    # Libraries differ on purpose over a leading space, and over special tokens in a text.
    special = re.compile("|".join(map(re.escape, [*tokenizer.get_added_vocab(), "▁"])))
    texts = [f"a{special.sub('', text)}" for text in probe_texts(tokenizer)]
    expected = tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
    return content if processor.encode(texts) == expected else None


def _model_of(tokenizer: Any) -> Any:
    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    rules = model.normalizer_spec
    rules.name, rules.remove_extra_whitespaces = "identity", False
    rules.add_dummy_prefix = "".join(tokenizer.tokenize("a")).startswith("▁")

    # SentencePiece first joins the pair whose piece scores highest, so a score is a place in the list of merges.
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"].get("merges", [])
    places = {"".join(pair): place for place, pair in reversed(list(enumerate(merges)))}
    vocabulary, added = tokenizer.get_vocab(), tokenizer.added_tokens_decoder
    for piece in sorted(vocabulary, key=vocabulary.get):
        kind = _kind(piece, added.get(vocabulary[piece]), tokenizer.unk_token)
        model.pieces.add(piece=piece, score=-places.get(piece, len(merges)), type=kind)
    return model


def _kind(piece: str, added: Any, unknown: str | None) -> str:
    if piece == unknown:
        return "UNKNOWN"
    if added is not None:
        return "CONTROL" if added.special else "USER_DEFINED"
    return "BYTE" if _BYTE.fullmatch(piece) else "NORMAL"
