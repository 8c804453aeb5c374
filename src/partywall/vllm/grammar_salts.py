"""Give each `cache_salt` grammar caches of its own.

A salt inside the grammar would not do. xgrammar also caches each rule by its structure, so a schema that differs only
in a comment still compiles a hundred times sooner once anyone has sent it.
"""

import copy
import threading
from collections import OrderedDict
from typing import Any

from cachetools import LRUCache
from vllm import envs
from vllm.v1.structured_output import StructuredOutputManager

from partywall.vllm import internals

_MOST_SALTS, _PARTS_OF_THE_CACHE = 64, 16


def install() -> None:
    internals.check("grammar manager class", StructuredOutputManager)
    create = StructuredOutputManager._create_grammar

    def create_with(request: Any, backend: Any) -> Any:
        return create(request, _for_salt(backend, request.cache_salt))

    def create_in(manager: Any, request: Any) -> Any:
        double = copy.copy(manager)
        double.backend = _for_salt(manager.backend, request.cache_salt)
        return create(double, request)

    is_static = internals.COMPILES_WITH_A_GIVEN_BACKEND
    StructuredOutputManager._create_grammar = staticmethod(create_with) if is_static else create_in


def _for_salt(backend: Any, salt: str | None) -> Any:
    if not salt:
        return backend
    # The table is the backend's own. Each share has its own backend, so no share's salts push out another's.
    by_salt, lock = vars(backend).setdefault("partywall_by_salt", (OrderedDict(), threading.Lock()))
    with lock:
        by_salt[salt] = own = by_salt.pop(salt, None) or _with_empty_caches(backend)
        if len(by_salt) > _MOST_SALTS:
            by_salt.popitem(last=False)
    return own


def _with_empty_caches(backend: Any) -> Any:
    """Copy a backend with empty caches. The copy keeps the vocabulary's index, which is slow to build and fixed."""
    import xgrammar

    own, limit = copy.copy(backend), (envs.VLLM_XGRAMMAR_CACHE_MB << 20) // _PARTS_OF_THE_CACHE
    del own.partywall_by_salt
    for name, value in vars(backend).items():
        if isinstance(value, xgrammar.GrammarCompiler):
            vocabulary = value.compile_grammar('root ::= "a"').tokenizer_info
            setattr(own, name, xgrammar.GrammarCompiler(vocabulary, cache_limit_bytes=limit))
        elif isinstance(value, LRUCache):  # This is Outlines' cache. The guidance backend keeps no grammars.
            setattr(own, name, LRUCache(value.maxsize))
    return own
