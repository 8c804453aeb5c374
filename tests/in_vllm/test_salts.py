"""The keys of vLLM's own grammar caches."""

import json

import pytest
import xgrammar
from engine import configuration
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from partywall.vllm import grammar_salts, internals

SCHEMA = {"type": "object", "properties": {"name": {"type": "string", "pattern": "^[a-z]{1,4}$"}}}


@pytest.mark.parametrize(("is_installed", "compilers"), [(True, [0, 1, 0, 2]), (False, [0, 0, 0, 0])])
def test_each_salt_has_a_compiler_of_its_own(is_installed, compilers, monkeypatch):
    used, compile_schema = [], xgrammar.GrammarCompiler.compile_json_schema
    monkeypatch.setattr(StructuredOutputManager, "_create_grammar", vars(StructuredOutputManager)["_create_grammar"])
    monkeypatch.setattr(
        xgrammar.GrammarCompiler,
        "compile_json_schema",
        lambda self, *arguments, **options: used.append(self) or compile_schema(self, *arguments, **options),
    )
    if is_installed:
        grammar_salts.install()
    manager = StructuredOutputManager(configuration(tokenizer=True))
    for salt in ("one", "two", "one", None):
        sampling = SamplingParams(structured_outputs=StructuredOutputsParams(json=json.dumps(SCHEMA)))
        sampling.structured_outputs._backend = "xgrammar"
        request = Request("r", [0], sampling, None, cache_salt=salt)
        assert not internals.compile_grammar(manager, request, manager.grammar_init).is_terminated()
    distinct = list(dict.fromkeys(map(id, used)))
    assert [distinct.index(id(each)) for each in used] == compilers
