"""What `hloscope run` does inside each Python process of the job. A failure here never stops the user's program."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import json
import os
import re
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

from . import flags, jax_private
from .patching import once_imported, patched
from .resident.watcher import Watcher
from .steps import StepCounter

SETTINGS = "HLOSCOPE_AGENT"
"""This environment variable holds the settings, as JSON."""
REPORT_PREFIX = "agent-"
REFUSED = 2


def start() -> None:
    if os.environ.get(SETTINGS):
        _Agent(json.loads(os.environ[SETTINGS])).start()


class _Agent:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self._mode = settings, settings["mode"]
        self._patches = contextlib.ExitStack()  # the patches last as long as the process
        self._recorders: list[Any] = []
        self._report: dict[str, Any] = {"versions": {}, "graph_mode_peaks": [], "replicas": 1}
        self._folder, self._writing = "", threading.RLock()
        self._follow: Any = None
        self._is_dry = bool(settings.get("script") and settings["script"]["options"]["is_dry"])
        is_counted = self._mode == "dump" and settings.get("steps") and not self._is_dry
        self._counter = StepCounter(settings["steps"], self.stop) if is_counted else None
        self._watcher = Watcher() if self._mode == "dump" and not self._is_dry else None

    @property
    def folder(self) -> str:
        return self._folder

    def report(self, key: str, value: object) -> None:
        """Stores the value at once, since the script may be killed."""
        self._report[key] = value
        self._attempt(self._save_report)

    def start(self) -> None:
        self._own_folder()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._own_folder)
        for package, prepare in (("jax", self._prepare_jax), ("tensorflow", self._prepare_tensorflow)):
            self._patches.enter_context(once_imported(package, functools.partial(self._attempt, prepare)))
        _KEEP.append(self)

    def _own_folder(self) -> None:
        """Module ids restart in each process, so processes that share a folder overwrite each other's files."""
        self._folder = os.path.join(self._settings["folder"], f"{socket.gethostname()}-{os.getpid()}")
        self._attempt(self._set_flags)

    def _set_flags(self) -> None:
        if self._mode == "dump" and not self._is_dry:  # a dry run keeps only the programs that it has planned
            os.environ.update(flags.for_dumping(os.environ, self._folder, self._settings.get("module_re")))
        else:
            os.environ.update(flags.for_measuring(os.environ))
        if self._settings.get("memory_fraction"):  # the flag would overrule the imitated card's size
            os.environ["XLA_FLAGS"] = flags.with_flags(os.environ, "XLA_FLAGS", [], [flags.POOL_POLICY])

    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            print(f"hloscope: going on without part of the capture ({error!r})", file=sys.stderr)

    def _prepare(self, package: str) -> Any:
        self._attempt(self._set_flags)  # many scripts assign XLA_FLAGS just before the import
        module = sys.modules[package]
        self._report["versions"].update({"python": sys.version.split()[0], package: module.__version__})
        # Exit handlers run last to first, and this one must run before the framework's own.
        atexit.unregister(self._finish)
        atexit.register(self._finish)
        if self._settings.get("script"):
            self._follow_script(package)
        return module

    def _follow_script(self, package: str) -> None:
        """The user has asked for more than a capture, so the script does not go on without it."""
        try:
            self._follow = self._follow or _hloscope(self._settings["script"]["version"])(self._settings, self)
            self._patches.enter_context(self._follow(package))
        except Exception as error:
            is_refusal = isinstance(error, _Unusable) or type(error).__module__.startswith("hloscope.")
            if not is_refusal and not self._is_dry:
                raise
            refuse = functools.partial(_refuse, str(error) if is_refusal else f"the dry run failed ({error!r})")
            if package == "jax" and "tensorflow" in sys.modules:  # TensorFlow imports any JAX that is installed
                jax_private.before_compiling(self._patches, refuse)
            else:
                refuse()

    def _watch_arrays(self, module: str) -> None:
        if self._watcher:
            arrays = importlib.import_module(f".resident.{module}", __package__)
            self._patches.enter_context(arrays.noticing_calls(self._watcher.notice))
            self._watcher.frameworks.append(arrays.Arrays())

    def _prepare_jax(self) -> None:
        jax = self._prepare("jax")
        if self._mode == "dump":
            self._attempt(lambda: jax_private.keep_cache_off(self._patches))
        self._attempt(lambda: self._watch_arrays("jax_arrays"))
        if counter := self._counter:
            self._attempt(lambda: jax_private.before_each_step(self._patches, counter.count))
        if self._settings.get("memory_fraction"):
            self._attempt(self._limit_jax)
        if self._mode == "eager" and self._settings["framework"] == "jax":
            from . import jax_eager

            recorder = jax_eager.JaxRecorder(whole_process=True)
            self._recorders.append(recorder)
            self._patches.enter_context(recorder.watching())
            self._patches.enter_context(patched(jax, "jit", functools.partial(self._stepping_jit, jax_eager, recorder)))

    def _limit_jax(self) -> None:
        """Sets the pool's fraction where the GPU's options are read, since until then the script may change it."""

        def wrap(original: Any) -> Any:
            def options(*args: Any, **kwargs: Any) -> Any:
                for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
                    os.environ.pop(name, None)
                given = original(*args, **kwargs)
                given.pop("memory_fraction_policy", None)  # from jaxlib 0.12.1 it would let the pool grow
                return {**given, "memory_fraction": self._settings["memory_fraction"]}

            return options

        jax_private.wrap_gpu_options(self._patches, wrap)

    def _stepping_jit(self, jax_eager: Any, recorder: Any, original: Any) -> Any:
        @functools.wraps(original)
        def jit(fun: Any = None, **options: Any) -> Any:
            if fun is None:
                return functools.partial(jit, **options)
            jitted = original(fun, **options)
            if not self._is_target(getattr(getattr(fun, "func", fun), "__name__", "")):
                return jitted

            def step(*args: Any, **kwargs: Any) -> Any:
                if recorder.is_in_step or jax_eager.is_tracing((args, kwargs)):
                    return jitted(*args, **kwargs)
                with (
                    recorder.step([args, kwargs], jax_eager.argument_shapes((args, kwargs))),
                    jax_eager.jax.disable_jit(),
                ):
                    result = jitted(*args, **kwargs)
                self._stop_if_enough(recorder.steps_taken)
                return result

            functools.update_wrapper(step, jitted)
            vars(step).update({name: getattr(jitted, name) for name in dir(jitted) if not name.startswith("_")})
            return step

        return jit

    def _prepare_tensorflow(self) -> None:
        tf = self._prepare("tensorflow")
        from .tf_replicas import noting_replicas

        def note(count: int) -> None:
            self._report["replicas"] = max(count, self._report["replicas"])

        self._attempt(lambda: self._patches.enter_context(noting_replicas(note)))
        if self._mode == "dump":
            from .tf_lines import users_lines
            from .tf_variables import noting_variables

            self._patches.enter_context(users_lines())
            self._attempt(lambda: self._patches.enter_context(noting_variables(self._report.setdefault("inputs", {}))))
        self._attempt(lambda: self._watch_arrays("tf_arrays"))
        if self._counter:
            from .tf_eager import function_class

            self._patches.enter_context(self._counter.in_tensorflow(tf, function_class()))
        if self._settings.get("limit_bytes"):
            limit = [tf.config.LogicalDeviceConfiguration(memory_limit=self._settings["limit_bytes"] >> 20)]
            for device in tf.config.list_physical_devices("GPU"):
                tf.config.set_logical_device_configuration(device, limit)
                tf.config.experimental.set_memory_growth = lambda *args, **kwargs: None  # a limit forbids growth
        if self._mode == "dump" or self._settings["framework"] != "tensorflow":
            return
        from . import tf_eager

        function = tf_eager.function_class()
        if self._mode == "graph":
            self._patches.enter_context(patched(function, "__init__", _without_xla))
            self._patches.enter_context(patched(function, "__call__", functools.partial(self._graph_call, tf_eager)))
            return
        tf.config.run_functions_eagerly(True)
        recorder = tf_eager.TensorFlowRecorder(whole_process=True)
        self._recorders.append(recorder)
        self._patches.enter_context(recorder.watching())
        self._patches.enter_context(
            patched(function, "__call__", functools.partial(self._eager_call, tf_eager, recorder))
        )

    def _eager_call(self, tf_eager: Any, recorder: Any, original: Any) -> Any:
        def call(function: Any, *args: Any, **kwargs: Any) -> Any:
            is_step = tf_eager.tf.executing_eagerly() and self._is_target(tf_eager.function_name(function))
            if recorder.is_in_step or not is_step:
                return original(function, *args, **kwargs)
            with recorder.step([args, kwargs], tf_eager.argument_shapes((args, kwargs))):
                result = original(function, *args, **kwargs)
            self._stop_if_enough(recorder.steps_taken)
            return result

        return call

    def _graph_call(self, tf_eager: Any, original: Any) -> Any:
        """Keras calls its step from inside another function, so a step is the outermost call that traced it."""
        outermost: list[Any] = []
        steps: set[int] = set()

        def call(function: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_target(tf_eager.function_name(function)):
                steps.add(id((outermost or [function])[0]))
            if outermost or not tf_eager.tf.executing_eagerly():
                return original(function, *args, **kwargs)
            allocator = tf_eager.Allocator()
            outermost.append(function)
            try:
                result = original(function, *args, **kwargs)
            finally:
                outermost.clear()
            if id(function) in steps and allocator.has_statistics:
                self._report["graph_mode_peaks"].append(allocator.read("peak"))
                self._stop_if_enough(len(self._report["graph_mode_peaks"]))
            return result

        return call

    def _is_target(self, name: str) -> bool:
        """XLA's module names keep only a name's letters, digits and underscores."""
        return re.sub(r"[\W_]", "", name) == re.sub(r"[\W_]", "", self._settings["function"])

    def _stop_if_enough(self, steps: int) -> None:
        if steps >= self._settings["steps"]:
            self.stop()

    def stop(self) -> None:
        self._writing.acquire()  # for good: a second thread that gets here waits for the end
        self._report["was_stopped"] = True
        self._finish()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)

    def _finish(self) -> None:
        self._attempt(self._count_arrays)
        self._attempt(self._write_report)

    def _count_arrays(self) -> None:
        """Python keeps the traceback of an error that ends the script, and with it the variables of its functions."""
        if self._watcher:
            self._report["resident"] = self._watcher.finish(getattr(sys, "last_traceback", None))

    def _write_report(self) -> None:
        from .gpu import reading

        for recorder in self._recorders:
            if not recorder.series and recorder.has_ops:  # the function never showed, so the whole run is the step
                recorder.end([])
            self._report["eager"] = list(recorder.series.values())
        if self._mode == "dump" and not self._is_dry and os.path.isdir(self._folder):
            compiled_by_jax = any(".jit_" in name or ".pmap_" in name for name in os.listdir(self._folder))
            self._report["gpu"] = reading(
                "jax" if compiled_by_jax else "tensorflow" if "tensorflow" in sys.modules else "jax"
            )
        self._save_report()

    def _save_report(self) -> None:
        self._report["pool_settings"] = flags.pool_settings(os.environ)
        name = f"{REPORT_PREFIX}{self._mode}-{os.path.basename(self._folder)}.json"
        os.makedirs(self._settings["folder"], exist_ok=True)
        with self._writing, open(os.path.join(self._settings["folder"], name), "w") as stream:
            json.dump(self._report, stream)


class _Unusable(Exception):
    pass


def _hloscope(version: str) -> Any:
    """The agent needs no hloscope in the script's Python, but rewriting and planning do."""
    remedy = f"Install hloscope {version} there, as with: {sys.executable} -m pip install PATH_OF_YOUR_CLONE"
    try:
        found = importlib.import_module("hloscope").__version__
        if found == version:
            return importlib.import_module("hloscope.api.following").follower
    except (ImportError, AttributeError, SyntaxError) as error:
        raise _Unusable(
            f"--shrink, --plan and --dry-run need hloscope in the script's Python ({error}). {remedy}"
        ) from None
    raise _Unusable(f"the script's Python has hloscope {found}, and the command is of {version}. {remedy}")


def _refuse(message: str) -> None:
    print(f"hloscope: {message}", file=sys.stderr, flush=True)
    os._exit(REFUSED)


def _without_xla(original: Any) -> Any:
    def initialise(function: Any, *args: Any, **options: Any) -> None:
        original(function, *args, **{**options, "jit_compile": False} if options.get("jit_compile") else options)

    return initialise


# If the agent were collected, its patches would be undone.
_KEEP: list[_Agent] = []
