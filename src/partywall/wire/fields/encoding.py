"""The fields of the routes that generate nothing: embeddings, reranking and tokenising."""

from partywall.wire.fields.chat import CONVERSATION, MESSAGE
from partywall.wire.fields.common import COMMON, SET_BY_THE_GATEWAY, TEMPLATE_ARGUMENTS, TOKENISING, each
from partywall.wire.shape import NUMBER, Json, Refused, Using

_POOLING: Json = {
    **COMMON,
    **TOKENISING,
    "use_activation": bool,
    "padding": Refused(
        "would lengthen each input beyond what the caps count", owned=True, harmless=(False, "do_not_pad")
    ),
}
_IN_PARTS: Json = {"content": MESSAGE["content"]}
_USAGE: Json = each("prompt_tokens total_tokens", int)
EMBEDDINGS_REQUEST: Json = {
    **_POOLING,
    "input": (str, [(str, int, [int])]),
    "encoding_format": {"float", "base64"},
    **each("dimensions embd_normalize", int),
    **each("embed_dtype endianness", str),
    "messages": Using("moves_prefix", [MESSAGE]),
    **each("add_generation_prompt continue_final_message", bool),
}
EMBEDDINGS_REPLY: Json = {
    "data": [{"object": str, "index": int, "embedding": (str, list)}],
    "usage": _USAGE,
    **each("object model", SET_BY_THE_GATEWAY),
}
RERANK_REQUEST: Json = {
    **_POOLING,
    "instruction": str,
    "query": (str, Using("moves_prefix", _IN_PARTS)),
    "documents": ([(str, {"text": str} | _IN_PARTS)], _IN_PARTS),
    **each("top_n max_tokens_per_query max_tokens_per_doc", int),
    **each("return_documents return_text", bool),
    "chat_template_kwargs": TEMPLATE_ARGUMENTS,
}
RERANK_REPLY: Json = {
    "results": [{"index": int, "relevance_score": NUMBER, "document": (str, {"text": str})}],
    "usage": _USAGE,
    **each("id model", SET_BY_THE_GATEWAY),
}
TOKENIZE_REQUEST: Json = {
    **COMMON,
    **CONVERSATION,
    "prompt": (str, [str]),
    "content": str,
    **each("add_special_tokens return_token_strs add_special parse_special with_pieces", bool),
}
TOKENIZE_REPLY: Json = {"tokens": list, "token_strs": [str], "count": (int, [int]), "max_model_len": int}
DETOKENIZE_REQUEST: Json = {**COMMON, "tokens": [(int, [int])], "skip_special_tokens": bool}
DETOKENIZE_REPLY: Json = {**each("prompt content", str), "text": (str, [str])}
