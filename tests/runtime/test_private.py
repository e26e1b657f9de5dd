import contextlib

import jax
import pytest
from jax._src import compilation_cache, compiler

import hloscope
from hloscope.runtime.agent import jax_private
from hloscope.runtime.jax.private.functions import jit_options_of


def test_a_jitted_functions_options_are_read_back():
    place = jax.sharding.NamedSharding(jax.make_mesh((1,), ("x",)), jax.sharding.PartitionSpec())
    given = {"static_argnums": (1,), "out_shardings": place, "compiler_options": {"xla_disable_hlo_passes": "cse"}}
    assert jit_options_of(jax.jit(lambda x, n: x * n, **given)) == given | {"static_argnames": ("n",)}
    assert jit_options_of(jax.jit(lambda x: x)) == {}


def test_a_name_that_is_gone_is_named_with_the_feature_that_needs_it(monkeypatch, tmp_path):
    monkeypatch.delattr(compiler, "get_compile_options")
    with pytest.raises(hloscope.HloscopeError, match=r"capture\(\).*get_compile_options"), hloscope.capture(tmp_path):
        pass
    with pytest.raises(hloscope.HloscopeError, match="options of a jitted function.*_jit_info"):
        jit_options_of(object())
    monkeypatch.delattr(compilation_cache, "_is_cache_enabled")
    with pytest.raises(RuntimeError, match="no jax._src.compilation_cache._is_cache_enabled"):
        jax_private.keep_cache_off(contextlib.ExitStack())
