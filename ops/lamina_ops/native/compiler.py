"""From generated IR to machine code in this process, by way of the disk cache."""

import functools
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from lamina_ops import disk_cache
from lamina_ops.native.instructions import InstructionSet

_linking = threading.Lock()


@functools.cache
def target_machine(isa: InstructionSet) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    system = llvm.get_process_triple().partition("-")[2]
    target = llvm.Target.from_triple(f"{isa.architecture}-{system}")
    features = ",".join(f"+{feature}" for feature in isa.features)
    return target.create_target_machine(isa.cpu, features, opt=2, reloc="pic", codemodel="small")


def optimize(module: ir.Module, isa: InstructionSet) -> llvm.ModuleRef:
    """Clean the IR up. Kernels are unrolled and vectorized by hand, so the full pipeline only adds time."""
    machine = target_machine(isa)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return parsed


def load(
    key: str,
    generate: Callable[[], ir.Module],
    isa: InstructionSet,
    exports: Sequence[str],
    imports: Mapping[str, int] = {},
) -> list[int]:
    """The addresses of a module's functions, which stay valid until the process ends."""
    source = disk_cache.source_digest(Path(__file__).parents[1])
    machine_code = disk_cache.cached(
        "kernels",
        f"{key} {isa} {llvm.get_process_triple()} {llvmlite.__version__} {source}",
        lambda: target_machine(isa).emit_object(optimize(generate(), isa)),
    )
    library = llvm.JITLibraryBuilder().add_object_img(machine_code).add_current_process()
    for name in exports:
        library.export_symbol(name)
    for name, address in imports.items():
        library.import_symbol(name, address)
    with _linking:
        linked = library.link(_linker(), uuid.uuid4().hex)
    addresses = [linked[name] for name in exports]
    linked.detach()  # threads may still be in this code while Python shuts down
    return addresses


@functools.cache
def _linker() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    linker = llvm.create_lljit_compiler(use_jit_link=True)
    linker._owned = True  # never freed, like the code that it holds
    return linker
