import ast
import itertools
import re

from samples import ROOT

import hloscope

LAYERS = [
    "model",
    "parse",
    "dumps",
    "frameworks",
    "memory",
    "eager",
    "attribution",
    "causes",
    "analysis",
    "runtime",
    "fixes",
    "sharing",
    "render",
    "api",
    "cli",
]


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module or ""


def test_imports_go_one_way_and_only_runtime_and_fixes_import_frameworks():
    folders = {path.parent.name for path in (ROOT / "hloscope").glob("*/__init__.py")}
    assert folders == set(LAYERS)
    for rank, layer in enumerate(LAYERS):
        banned = [f"hloscope.{later}" for later in LAYERS[rank + 1 :]]
        banned += [] if layer in ("runtime", "fixes") else ["jax", "jaxlib", "tensorflow", "keras"]
        for file in (ROOT / "hloscope" / layer).rglob("*.py"):
            for name, prefix in itertools.product(imports(file), banned):
                assert not f"{name}.".startswith(f"{prefix}."), f"{file} imports {name}"


def test_every_public_name_resolves_and_is_documented():
    assert [name for name in hloscope.__all__ if not getattr(hloscope, name).__doc__] == []


def test_long_chains_and_deep_nesting_need_no_recursion(tmp_path):
    chain = "".join(f'  v{n + 1} = f32[256] negate(v{n}), metadata={{op_name="neg"}}\n' for n in range(30_000))
    file = tmp_path / "module_0000.m.before_optimizations.txt"
    file.write_text(f"HloModule jit_m\n\nENTRY e {{\n  v0 = f32[256] parameter(0)\n{chain}}}\n")
    assert hloscope.load(tmp_path).eager.peak_bytes == 3 * 1024
    calls = "".join(
        f"\n{'ENTRY ' * (n == 2000)}c{n} {{\n  p{n} = f32[] parameter(0)\n"
        f'  r{n} = f32[] call(p{n}), to_apply=c{n - 1}, metadata={{op_name="jit(g)"}}\n}}\n'
        for n in range(1, 2001)
    )
    file.write_text(f"HloModule jit_m\n\nc0 {{\n  p = f32[] parameter(0)\n}}\n{calls}")
    assert "nest more than" in hloscope.load(tmp_path).notes[-1]


def test_only_parse_reads_attribute_text():
    for file in (ROOT / "hloscope").rglob("*.py"):
        if file.parent.name != "parse":
            assert "_metadata" not in {
                getattr(node, "attr", "")[-9:] for node in ast.walk(ast.parse(file.read_text()))
            }, file


def private_jax_names(file):
    """Yields JAX's private modules that a file names, and in a file that uses JAX, the private fields of others."""
    text, modules = file.read_text(), list(imports(file))
    uses_jax = any(name.partition(".")[0] == "jax" for name in modules)
    # These are Equinox's, Keras's and Python's.
    others = {"_cached", "_symbolic_build", "_exit", "_getframe", "_replace"}
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom):
            modules += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value != "jaxlib":
            modules.append(node.value)
        elif uses_jax and isinstance(node, ast.Attribute) and f"self.{node.attr}" not in text:
            yield from set(re.findall(r"^_[a-z].*", node.attr)) - others
    yield from filter(re.compile(r"jax\.(_[a-z]|interpreters)|jaxlib\b").match, modules)


def test_private_jax_names_are_in_one_folder_and_one_file_of_the_agent():
    package = ROOT / "hloscope"
    files = package.rglob("*.py")
    assert {file.relative_to(package).as_posix() for file in files if any(private_jax_names(file))} == {
        *(f"runtime/jax/private/{name}.py" for name in ("arrays", "cudnn", "functions", "modules", "programs")),
        "runtime/agent/jax_private.py",
        "runtime/repro.py",  # it goes into a bundle, and runs without hloscope
    }
