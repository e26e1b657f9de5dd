"""The phrases of XLA's and TensorFlow's memory errors, as patterns for squeezed text (see text.py).

Each lies within one printed line, since anything may stand between two lines. Of two that start at one place, the
earlier in the table counts.
"""

from __future__ import annotations

import re

_DIGITS = r"\d{1,20}(?:\n\d{1,20})?"
"""These digits may be wrapped, so the pattern is used only where a unit or a word shows the number's end."""
_NUMBER = rf"-?{_DIGITS}(?:\.\d{{1,6}}(?:\n\d{{1,6}})?)?"
_SIZE = rf"({_NUMBER}(?:[KMGT](?:iB|B)?|[PE]iB|[Bb]ytes|B))"
_COUNT = rf"({_DIGITS})"
_BARE = r"(\d{1,20})(?!\d|[-:.,/]\d)"
"""This matches a number that ends its line.

If the newline was lost, it may have run into a date, and is then not read.
"""
_SHAPE = r"(\(?[a-z][\w\n]{1,12}\[[\d,<=\n]{0,200}\])"
_HOST_ALLOCATOR = r"(?:[a-z_]{0,12}(host)_bfc|(?:mkl)?cpu)"

_REQUESTS = {
    # Out of memory while trying to allocate 1.74GiB with allocator GPU_0_bfc on device 0.
    "request": rf"Outofmemorywhiletryingtoallocate{_SIZE}",
    "async_request": rf"AllocAsyncfailedtoallocate{_SIZE}",
    # Failed to allocate request for 1.00GiB (1073741824B) on device ordinal 0
    "exact_request": rf"Failedtoallocate(?:requestfor|(?=[\d.]{{1,20}}\w{{1,5}}ondevice)){_SIZE}(?:\({_SIZE}\))?",
    # Out of host memory while trying to allocate 12000000000 bytes
    "pinned_request": rf"Outofhostmemorywhiletryingtoallocate{_SIZE}",
    # Failed to allocate a 4294967296-byte pinned host staging buffer for a device-to-host transfer.
    "staging_request": rf"Failedtoallocatea{_COUNT}-bytepinnedhost",
    # Out of memory allocating 85898814480 bytes.    (the CPU backend; CuPy goes on with "(allocated so far")
    "cpu_request": rf"Outofmemoryallocating{_SIZE}(?!\(allocatedsofar)",
    # Allocator (GPU_0_bfc) ran out of memory trying to allocate 1.02GiB from the lower end with freed_by_count=0.
    "retry": rf"ranoutofmemorytryingtoallocate{_SIZE}"
    r"(?:[a-z]{0,30}withfreed_by_count|\.Thecallerindicatesthatthisisnotafailure)",
    # Allocator (GPU_0_bfc) ran out of memory trying to allocate 1.74GiB (rounded to 1866481664)
    "headline": rf"ranoutofmemorytryingtoallocate{_SIZE}(?:\(roundedto{_COUNT}\))?",
    "host_headline": rf"Allocator\({_HOST_ALLOCATOR}\)",
    # ... on /job:localhost/replica:0/task:0/device:CPU:0 by allocator mklcpu
    "host_allocator": rf"allocator{_HOST_ALLOCATOR}",
    # OOM when allocating tensor with shape[1371980,105542] and type float on
    "tensor": r"OOMwhenallocatingtensor(?:with|of)shape\[([\d,\n]{0,200})\]"
    r"(?:andtype(b?float(?:[136]\n?[624])?|double|half|bool|q?u?int(?:8|[136]\n?[624])|complex(?:6\n?4|1\n?2\n?8))(?=\D))?",
    # A failure with no size, or whose size is cut off.
    "sizeless": r"Outof(?:host)?memorywhiletryingtoallocate|OOMwhenallocatingtensor",
    "tensorflow_sizeless": r"failedtoallocatememory(?:(?<=(?:EXHAUSTED|exhausted|stedError):.{22})|(?<=\}\}.{22}))",
    # Failed copying input tensor from ...CPU:0 to ...GPU:0 in order to run _EagerConst: Dst tensor is not initialized.
    "host_copy": r"Dsttensorisnotinitialized",
    # failed to initialize batched cufft plan with customized allocator: Allocating 6442450944 bytes exceeds the memory
    # limit of 4294967296 bytes.
    "fft": r"ailedtoallocateworkarea|cufftplanwithcustomizedallocator|cuFFTbatchedplanwithscratchallocator",
    "scratch_limit": rf"Allocating{_SIZE}exceedsthememorylimitof{_SIZE}",
    # jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED, or Elixir's ** (RuntimeError)
    "raised": r"(?:Runtime|Value|Exhausted|Internal|Unknown|Load)Error(?=[:()])",
}
_DRIVER = {
    # failed to allocate 10.00GiB (10737418240 bytes) from device: CUDA_ERROR_OUT_OF_MEMORY
    "refused": rf"ailedtoallocate{_SIZE}\({_SIZE}\)fromdevice",
    # failed to alloc 14555565056 bytes unified memory; result: CUDA_ERROR_OUT_OF_MEMORY
    "refused_unified": rf"ailedtoalloc{_SIZE}unifiedmemory",
    # failed to alloc 12524123136 bytes on host: CUDA_ERROR_OUT_OF_MEMORY
    "refused_pinned": rf"ailedtoalloc{_SIZE}onhost",
    "refused_pinned_size": rf"ouldnotallocatepinnedhost(?:memory)?ofsize:{_BARE}(?=[\s\S])",
    # Free memory/Total memory: 1234567/17179869184
    "driver_free": rf"Freememory/Totalmemory:{_COUNT}/{_BARE}(?=[\s\S])",
    # Memory usage: 4325376 bytes free, 4100784128 bytes total.    (after a library failed to start)
    "library_free": rf"Memoryusage:{_SIZE}free,{_SIZE}total",
    "driver": r"memorytryingtoinstantiate(?:commandbuffer|CUDAgraph)|_STATUS_ALLOC_FAILED"
    r"|cublashandle:theresourceallocationfailed|Cudafailure2?'outofmemory'",
    "driver_call": r"instantiate(?:commandbuffer|CUDAgraph)|in-memoryCUBIN|PTXtextasamodule|togetmodulefunction"
    r"|tolaunchCUDA(?:kernel|graph)|CUDAstream|toloadHSACO",
    "driver_start": r"PrimaryCtxRetain|initializingStreamExecutor|unabletocreateStreamExecutor|cuInit",
    "cuda_error": r"CUDA_ERROR_OUT_OF_MEMORY|hipErrorOutOfMemory|HIP_ERROR_OutOfMemory",
    "autotuning": r"Autotuningfailed|Allconfigsfailedduringprofiling|Failedtoprofileconfigs|CouldnotgetconfigforHLO"
    r"|EXECUTIONFAILED:",
    "cudnn_search": r"Failedtodeterminebestcudnnconvolutionalgorithm",
    "cudnn_fallback": r"onvolutionperformancemaybesuboptimal",
    # Shared memory size limit exceeded: requested 4194304, available: 101376
    "shared_memory": rf"Sharedmemorysizelimitexceeded:requested{_COUNT},(?:available:{_BARE}(?=[\s\S]))?",
    # Mosaic GPU kernel exceeds available shared memory: smem_bytes=262144 > max_smem_bytes=232448
    "mosaic_shared_memory": rf"availablesharedmemory:smem_bytes={_COUNT}>(?:max_smem_bytes={_BARE}(?=[\s\S]))?",
}
_TPU = {
    # Ran out of memory in memory space hbm. Used 17.60G of 16.00G hbm.
    "tpu_space": r"Ranoutofmemoryinmemoryspace((?i:hbm|host|[vsc]mem|sflag|))",
    "tpu_used": rf"Used{_SIZE}of{_SIZE}(hbm|host|[vsc]mem|sflag)?",
    # Aborting compilation early because it's unlikely to have enough memory. Requires 212.40G, has 30.75G available.
    "tpu_abort": rf"unlikelytohaveenough(?:device)?memory(?:\.Requires{_SIZE}(?:,has{_SIZE}available)?)?",
    # Scoped allocation with size 40.00M and limit 32.00M exceeded scoped vmem limit by 8.00M.
    "tpu_scoped": rf"Scopedallocationwithsize{_SIZE}(?:andlimit{_SIZE})?",
    # the total memory required for HLO temporaries (18.26G) exceeds available HBM (15.75G).
    "tpu_temporaries": rf"memoryrequiredforHLOtemporaries\({_SIZE}\)(?:exceedsavailable[A-Za-z]{{1,8}}\({_SIZE}\))?",
    # TPU TensorCore Hbm usage: 34.82G, SparseCore Hbm usage 174.10G, exceeding available bytes: 95.74G
    "tpu_cores": rf"Hbmusage:?{_SIZE},S(?:parse)?C(?:ore)?Hbmusage:?{_SIZE},exceeding(?:availablebytes:{_SIZE})?",
    # current allocation offset upper bound (140704 words) exceeds the legitimate user allocatable offset upper bound
    # (131071 words) in memory space 201 when allocating 23440 words.
    "sparse_core": rf"upperbound\({_COUNT}words\)exceeds[a-z]{{1,60}}\({_COUNT}words\)inmemoryspace{_COUNT}when",
    # Total hbm usage >= 17.60G:    and    Program hbm requirement 17.08G:
    "tpu_total": rf"Total([a-z]{{3,5}})usage>={_SIZE}",
    "tpu_program": rf"Program([a-z]{{3,5}})requirement:?{_SIZE}",
    # XLA::TPU program HBM usage: 52.5K / 31.25G    (logged for a program that fits, too)
    "tpu_usage": rf"TPUprogramHBMusage:{_SIZE}/{_SIZE}",
    # arguments  5.72G    and    HLO temp  19.46G (33.1% utilization: Unpadded (6.40G) Padded (19.32G), ...
    "tpu_part": rf"(program|arguments|HLOtemp){_SIZE}",
    "tpu_padding": rf"Unpadded\({_SIZE}\)Padded\({_SIZE}\)",
    # Output size 2.00G; shares 1.50G with arguments.
    "tpu_output": rf"Outputsize{_SIZE};shares{_SIZE}",
    # Allocation (size=34359738368) would exceed memory (size=17179869184) :: #allocation1
    # [shape = 'f32[512,4096,4096]{2,1,0:T(8,128)}', space=hbm, ... The window shape is f32[4096,4096]
    "tpu_allocation": rf"size={_COUNT}\)wouldexceedmemory\(size={_COUNT}\)",
    "allocation_shape": rf"shape='?{_SHAPE}",
    "allocation_space": r",space=(hbm|host|[vsc]mem|sflag)",
    "window_shape": rf"windowshapeis{_SHAPE}",
    # Error loading program 'jit_step': Attempting to reserve 13.50G at the bottom of memory. That was not possible.
    "tpu_loading": r"Errorloadingprogram'([^']{1,300})'",
    "tpu_run": rf"Attemptingto(?:reserve|allocate){_SIZE}",
    # There are 7.48G free, 0B reserved, and 7.48G reservable.
    "tpu_free": rf"Thereare{_SIZE}free(?:,{_SIZE}reserved,and{_SIZE}reservable)?",
    "tpu_largest_free": rf"largestcontiguousregionoffreememoryis{_SIZE}",
}
_PLAN = {
    # [executable_name='jit_step'] or [Op:__inference_step_498]
    "module": r"executable_name='([^']{1,300})'",
    "tensorflow_module": r"\[Op:__inference_([\w\n]{1,200})\]",
    # preallocated temp allocation:   16.32GiB
    "statistic": rf"(parameter|constant|maybe_live_out|preallocatedtemp|total)allocation:{_SIZE}",
    # Post Compilation Analysis: Graph output size: 48.250000 GB    (PyTorch/XLA, whose GB is binary too)
    "graph_size": rf"(Graphinput|Graphoutput|AliasedInput|Intermediatetensor)size:{_SIZE}",
    "list": r"Peakbuffers:",
    "tpu_list": r"Largestprogramallocationsin(hbm|host|[vsc]mem|sflag|)",
    # Buffer 3:    or, on a TPU,    3. Size: 256.00M
    "entry": r"Buffer[\d\n]{1,5}:",
    "tpu_entry": r"\.(?<=\d\.)(?=Size:)",
    "entry_size": rf"Size:{_SIZE}",
    "entry_unpadded": rf"Unpaddedsize:{_SIZE}",
    "entry_shape": rf"Shape:{_SHAPE}",
    "argument_shape": rf"EntryParameterSubshape:{_SHAPE}",
    "op_name": r'op_name="([^"]{0,1500})"',
    "source": r'source_file="([^"]{1,600})"source_line=(\d{1,7})',
    "entry_end": r"===={17,23}",
    "traceback": r"Traceback\(mostrecentcalllast\)",
    #   File "/app/train.py", line 7, in <module>    or, from IPython,    File ~/app/train.py:7, in step(x)
    "frame": rf'File"([^"]{{1,600}})",line{_COUNT},in',
    "ipython_frame": rf'File([~/][^":]{{1,600}}\.py):{_COUNT},in',
}
_STATISTIC = rf"(?:({_NUMBER}(?:[KMGTPE]iB|B(?![a-z])))|{_BARE})"
_POOL = {
    # XLA backend allocating 1.40GiB (1501560832 bytes) on device 0 for BFCAllocator.
    "pool_announced": rf"XLAbackend(?:allocating|willuseupto){_SIZE}(?:\({_SIZE}\))?ondevice[\d\n]{{1,4}}forBFC",
    # Created device /job:localhost/replica:0/task:0/device:GPU:0 with 13942 MB memory
    "tensorflow_pool": rf"device:GPU:\d{{1,3}}with({_DIGITS}MB)memory",
    # Limit:  1.40GiB, or in bytes
    "limit": rf"Limit:{_STATISTIC}",
    "most_in_use": rf"MaxInUse:{_STATISTIC}?",
    "in_use": rf"InUse:{_STATISTIC}",
    "chunks_in_use": rf"SumTotalofin-usechunks:{_SIZE}",
    # Total bytes in pool: 18995773440 memory_limit_: 18995773440 available bytes: 0
    "pool_sizes": rf"(?:inpool|total_region_allocated_bytes_):(?:{_SIZE}|{_COUNT})"
    rf"memory_limit_:(?:{_SIZE}|{_COUNT})available",
    # Allocator memory summary: rounded request 4.00GiB, total free in pool 1.00GiB, largest free chunk usable by
    # lower end 1.00GiB, unallocated bytes 19.79GiB, pool size 59.38GiB, pool limit 79.18GiB
    "pool_summary": rf"Allocatormemorysummary:roundedrequest{_SIZE}",
    "summary_free": rf"totalfreeinpool{_SIZE}",
    "summary_largest": rf"largestfreechunk[a-z]{{0,40}}{_SIZE}",
    "summary_pool": rf"poolsize{_SIZE},poollimit{_SIZE}",
    "pool_dump": r"BFCAllocatordumpfor",
    # Free  at 7f5e0a000000 of size 2995773440 next 5
    "free_chunk": rf"Freeat[0-9a-fx\n]{{1,19}}ofsize(?:{_COUNT}(?=next|tag|by)|{_BARE}(?=[\s\S]))",
    # InUse at 33a000200 of size 67108864 tag lower allocation_annotation xla.execute{executable=jit_step}
    "held_chunk": rf"ofsize{_COUNT}tag[a-z_.]{{1,60}}\{{executable=([\w.<>\n-]{{1,200}})\}}",
    "allocator_line": r"bfc_allocator\.cc:[\d\n]{1,6}\](?=[*_x]{100})",
    "bar": r"([*_x][*_x]{99})",
}
_WARNINGS = {
    # Can't reduce memory use below -25.62GiB (-27506732520 bytes) by rematerialization; only reduced to 48.25GiB (...)
    "rematerialization": rf"reducememoryusebelow(?:[^;]{{1,90}};onlyreducedto{_SIZE}(?:\({_SIZE}\))?)?",
    "involuntary_remat": r"Involuntaryfullrematerialization",
    "unused_donation": r"Somedonatedbufferswerenotusable",
    "captured_constants": r"constantswerecaptured",
    # The byte size of input/output arguments (24696099900024) exceeds the base limit (27028357120).
    "arguments_too_large": rf"arguments\({_COUNT}\)exceedsthebaselimit|exceedsthebaselimit",
}
WARNINGS = frozenset({"retry", *_WARNINGS})
PHRASES = [
    (kind, re.compile(pattern, re.ASCII))
    for kind, pattern in (_REQUESTS | _DRIVER | _TPU | _PLAN | _POOL | _WARNINGS).items()
]
CUT_FIGURE = re.compile(r"(?:(?:allocation:|allocate|Size:|Used|requirement)[\d.]*\s?|(?:Limit|InUse):[\d.]*)\Z")
"""This matches a text that ends where a size is due, or in the middle of one."""

KEYWORDS = (
    "ofmemory", "OfMemory", "hostmemory", "OOM", "MEMORY", "ALLOC_FAILED", "ailedtoalloc", "aterializ", "Attemptingto",
    "requirement", "exceed", "Autotuning", "configsfailed", "cudnnconv", "donated", "captured", "Size:", "ofsize",
    "CUBIN", "BFCAllocator", "MBmemory", "MaxInUse", "allocationfailed", "Dsttensor", "bytesfree", "hbmusage",
    "enough", "nsufficient", "EXHAUSTED", "xhausted", "MemoryError", "bletoalloc", "notalloc", "tensorsize", "cuFFT",
)  # fmt: skip
"""A block with none of these, whitespace aside, is skipped unless a neighbour has one."""

CLIENTS = {
    "alphafold": ("alphafold", "AlphaFold", "colabfold"),
    "elixir": ("** (RuntimeError)", "EXLA", "(exla ", "[info] XLA ", "[error] Execution of replica", "[info] Stats:"),
    "julia": ("Reactant", "reactant_", "/.julia/", "ERROR: LoadError", "in expression starting at"),
    "torch": ("torch_xla", "Compilation Analysis:", "RuntimeError: Bad StatusOr access"),
    "jax": ("jaxlib", "jax.errors", "JaxRuntimeError", "/jax/"),
    "tensorflow": (
        "ResourceExhaustedError",
        "[Op:",
        "OP_REQUIRES",
        "tensorflow/python",
        "tensorflow.python",
        "Dst tensor",
    ),
}
"""These words, which are not squeezed, show what drives XLA. Where a log has several, the first in this table counts.
"""

_PARTS = re.compile(r"(-?\d+)(?:\.(\d+))?([KMGTPE]?)")


def rounded_size(text: str) -> tuple[int, int]:
    """Returns a printed size in bytes, and half of its last digit's worth.

    XLA's units are binary, with or without the "i".
    """
    found = _PARTS.match(text)
    if found is None:
        return 0, 0
    whole, decimals, prefix = found[1], found[2] or "", found[3]
    unit, scale = 1024 ** (" KMGTPE".index(prefix or " ")), 10 ** len(decimals)
    return int(whole + decimals) * unit // scale, unit // scale // 2 + 1 if prefix else 0


def size_bytes(*texts: str | None) -> int:
    """Reads the first of the texts that is there as a size."""
    return rounded_size(next(filter(None, texts), ""))[0]
