"""Compiles repro.hlo without running it, and prints the memory that XLA plans for it. Needs only JAX, 0.10 or later.

usage: python repro.py [cpu|gpu|tpu]
"""

import json
import pathlib
import re
import sys
from typing import Any

import jax
import numpy

# The header says which shardings the program left to XLA: allow_spmd_sharding_propagation_to_output={true,false}
_PROPAGATION = re.compile(r", (allow_spmd_sharding_propagation_to_(?:parameters|output))=\{([\w,]+)\}")
# Donated arguments that XLA itself pairs with results: buffer_donor={ (0, {}), (2, {}) }
_DONORS = re.compile(r", buffer_donor=\{ (.*?) \}")
_DONOR = re.compile(r"\((\d+), \{(\d*)\}\)")
# ENTRY %main (arguments: (f32[8], f32[8])) -> f32[8] {
_ONE_TUPLE_ARGUMENT = re.compile(r"^ENTRY \S+ \([^\s:]+: \([^()]*\)\) -> ", re.MULTILINE)


def stablehlo_of(text: str) -> Any:
    # JAX has no public way to compile HLO text, so these are private.
    try:
        from jax._src.interpreters.mlir import ir, make_ir_context
        from jaxlib import _hlo, _jax
    except ImportError as error:
        raise SystemExit(f"This needs JAX 0.10 or a later version that still parses HLO text ({error}).") from None
    stablehlo = _jax.mlir.hlo_to_stablehlo(_hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto())

    def simplify(op: Any) -> Any:
        # JAX 0.11 gives each custom call a list of empty tilings, and then cannot serialise it for a plugin.
        if "result_tilings" in op.attributes and not any(map(len, op.attributes["result_tilings"])):
            del op.attributes["result_tilings"]
        if op.name == "mhlo.copy":  # TensorFlow's. StableHLO has none, and XLA adds those that it needs
            op.result.replace_all_uses_with(op.operands[0])
            op.erase()
        return ir.WalkResult.ADVANCE

    with make_ir_context():
        module = ir.Module.parse(stablehlo)
        module.operation.walk(simplify)
        if donors := _DONORS.search(text):  # the conversion keeps aliases, but not these
            main = ir.SymbolTable(module.operation)["main"]
            arguments = [{each.name: each.attr for each in argument} for argument in main.arg_attrs]
            for number, element in _DONOR.findall(donors[1]):
                arguments[int(element or number)]["jax.buffer_donor"] = ir.BoolAttr.get(True)
            main.arg_attrs = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in arguments])
    return module


def compile_hlo(text: str, devices: list[Any], dump_to: str = "", xla_options: Any = (), replicas: int = 1) -> Any:
    """`xla_options` are pairs of a name and a value. Each replica is partitioned over its share of the devices."""
    module = stablehlo_of(text)
    from jaxlib import _jax

    options = _jax.CompileOptions()
    dumping = [("xla_dump_to", dump_to), ("xla_dump_hlo_as_text", True)] if dump_to else []
    options.env_option_overrides = [*xla_options, *dumping]
    options.parameter_is_tupled_arguments = bool(_ONE_TUPLE_ARGUMENT.search(text))  # StableHLO unpacks it
    if len(devices) > 1:
        options.num_replicas, options.num_partitions = replicas, len(devices) // replicas
        ids = numpy.array([device.id for device in devices]).reshape(replicas, -1)
        options.device_assignment = _jax.DeviceAssignment.create(ids)
    build = options.executable_build_options
    build.use_spmd_partitioning = len(devices) > replicas
    reads_mesh_shardings = jax.__version_info__ >= (0, 12)  # before 0.12, only GSPMD reads them
    build.use_shardy_partitioner = "xla.sdy" in text or ("{mesh[" in text and reads_mesh_shardings)
    for name, flags in _PROPAGATION.findall(text):
        setattr(build, name, [flag == "true" for flag in flags.split(",")])
    client = devices[0].client
    compile = client.compile if client.runtime_type == "compile_only_runtime" else client.compile_and_load
    with module.context:
        return compile(module, _jax.DeviceList(tuple(devices)), options)


def main() -> None:
    here = pathlib.Path(__file__).resolve().parent
    wanted = sys.argv[1] if sys.argv[1:] else json.loads((here / "bundle.json").read_text())["backend"] or "cpu"
    try:
        backend = jax.devices(wanted)[0].platform
    except RuntimeError:
        backend = jax.default_backend()
        print(f"There is no {wanted} here, so this compiles for the {backend}, whose plan may not show the problem.")
    memory = compile_hlo((here / "repro.hlo").read_text(), jax.devices(backend)[:1]).get_compiled_memory_stats()
    boundary = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    print(f"JAX {jax.__version__} on {backend}")
    for label, size in (
        ("arguments", memory.argument_size_in_bytes),
        ("outputs", memory.output_size_in_bytes - memory.alias_size_in_bytes),
        ("temporaries", memory.temp_size_in_bytes),
        ("total", boundary + memory.temp_size_in_bytes),
    ):
        print(f"{label:12}{size:>18,} bytes {size / 2**20:>12,.1f} MiB")
    print(f"The temporaries take {memory.temp_size_in_bytes / max(boundary, 1):,.1f} times the arguments and outputs.")


if __name__ == "__main__":
    main()
