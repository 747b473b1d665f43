"""A GPU's stand-in, on which the runner verifies our kernels through their own launchers.

It shows that a kernel's indices, barriers and arithmetic are right by the PTX ISA's description.
It says nothing of speed, or of what ptxas and the hardware do.
"""

import ctypes
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from emulator.translate import HERE, build
from tiletune.codegen import nvcc
from tiletune.codegen.artifact import Artifact
from tiletune.codegen.render import render, render_launcher
from tiletune.codegen.toolchain import find_toolchain
from tiletune.runner import bench
from tiletune.runner.launch import Kernel
from tiletune.runner.reference import layer, verify
from tiletune.runner.support import kernels
from tiletune.space.families import FAMILIES
from tiletune.system.processes import ProcessGroup


class Memory:
    def __init__(self):
        self.arrays = []

    def allocate(self, size_bytes):
        self.arrays.append(np.full(size_bytes + 256, kernels.POISON, np.uint8))
        return -(-self.arrays[-1].ctypes.data // 256) * 256

    def close(self):
        self.arrays.clear()


class Support(kernels.Support):
    def __init__(self, library):
        self.library = ctypes.CDLL(library)
        self.library.emulate.restype = ctypes.c_char_p
        self.device = SimpleNamespace(hardware=SimpleNamespace(sms=1, l2_bytes=1))
        self.stream = SimpleNamespace(
            handle=0,
            synchronize=lambda: None,
            set_bytes=ctypes.memset,
            upload=lambda address, data: ctypes.memmove(address, data, len(data)),
            download=ctypes.string_at,
        )

    def run(self, name, argument, blocks, sets=1):
        shape = blocks, sets, kernels.THREADS, 0, 1
        fault = self.library.emulate(self.library[name], ctypes.byref(argument), *shape)
        assert not fault, fault


class Emulator:
    def __init__(self, folder, monkeypatch):
        self.folder = folder
        files = (Path(kernels.__file__).with_name(name) for name in kernels.SOURCES)
        self.support = Support(build("".join(map(Path.read_text, files)), folder / "support.so"))
        self.stream, self.cublas = self.support.stream, None
        driver = "".join((HERE / name).read_text() for name in ("tensor_map.h", "driver.cu"))
        self.driver = self._host_library(f"#pragma GCC visibility push(default)\n{driver}")
        for module in (bench, layer, verify):
            monkeypatch.setattr(module, "Memory", Memory)
        monkeypatch.setattr(verify, "Graph", lambda _, enqueue: SimpleNamespace(replay=enqueue))
        monkeypatch.setattr(bench, "Timer", lambda *_: None)
        monkeypatch.setattr(bench, "vendor_routines", lambda *_: {})

    def kernel(self, config, edit=lambda source: source):
        family = FAMILIES[config.family]
        source = edit(render(family, [config]))
        launcher = render_launcher(family.launcher).replace("libcuda.so.1", self.driver)
        image = self.folder / f"{config.kernel_name}_{hash(source):x}"
        if not image.exists():
            image.write_text(str(build(source, image.with_suffix(".so"))))
        artifact = Artifact(
            config.kernel_name, "", self._host_library(launcher), 0, 0, 0.0, str(image)
        )
        return Kernel(artifact, config.launch_options)

    def _host_library(self, source):
        library = self.folder / f"host_{hash(source):x}.so"
        if not library.exists():
            compiled = nvcc.compile_library(find_toolchain(80), source, 80, ProcessGroup())
            assert compiled.binary, compiled.log
            library.write_bytes(compiled.binary)
        return str(library)
