"""The few parts of the CUDA driver API that the runner uses, with errors as exceptions."""

import ctypes
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu


class CudaError(Exception):
    """A driver call failed. `name` is the driver's name for the error."""

    def __init__(self, function: str, status: Any) -> None:
        self.name: str = cu.CUresult(status).name
        super().__init__(f"{function} failed with {self.name}")


class CaptureError(CudaError):
    """Something was done that a graph cannot hold. The context is still sound."""


def call(function: str, *arguments: Any) -> Any:
    """Call a driver function by name, and return its one result, if it has one."""
    status, *results = getattr(cu, function)(*arguments)
    if status:
        raise CudaError(function, status)
    return results[0] if results else None


class Stream:
    """A stream in a device's primary context, the one that PyTorch and the CUDA runtime use."""

    def __init__(self, ordinal: int) -> None:
        call("cuInit", 0)
        call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal)))
        self.handle = int(call("cuStreamCreate", cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def synchronize(self) -> None:
        call("cuStreamSynchronize", self.handle)

    def set_bytes(self, address: int, value: int, count: int) -> None:
        call("cuMemsetD8Async", address, value, count, self.handle)

    def upload(self, address: int, data: bytes) -> None:
        call("cuMemcpyHtoDAsync", address, data, len(data), self.handle)
        self.synchronize()

    def download(self, address: int, count: int) -> bytes:
        data = bytearray(count)
        call("cuMemcpyDtoHAsync", data, address, count, self.handle)
        self.synchronize()
        return bytes(data)

    def launch(self, function: Any, grid: tuple[int, int], threads: int, argument: Any) -> None:
        """Launch a kernel whose only parameter is this ctypes structure."""
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(argument))
        shape = (*grid, 1, threads, 1, 1)
        call("cuLaunchKernel", function, *shape, 0, self.handle, ctypes.addressof(pointers), 0)


class Memory:
    """Device allocations that are freed together."""

    def __init__(self) -> None:
        self._addresses: list[int] = []

    def allocate(self, size_bytes: int) -> int:
        self._addresses.append(int(call("cuMemAlloc", max(size_bytes, 1))))
        return self._addresses[-1]

    def close(self) -> None:
        while self._addresses:
            call("cuMemFree", self._addresses.pop())


class Graph:
    """What `enqueue` puts on a stream, captured for replay."""

    _executable: Any = None

    def __init__(self, stream: Stream, enqueue: Callable[[], None]) -> None:
        self._stream = stream
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call("cuStreamBeginCapture", stream.handle, mode)
        try:
            enqueue()
        finally:
            status, graph = cu.cuStreamEndCapture(stream.handle)
        if status:
            raise CaptureError("cuStreamEndCapture", status)
        self._executable = call("cuGraphInstantiate", graph, 0)
        call("cuGraphDestroy", graph)
        call("cuGraphUpload", self._executable, stream.handle)

    def replay(self) -> None:
        call("cuGraphLaunch", self._executable, self._stream.handle)

    def __del__(self) -> None:
        if self._executable is not None:
            cu.cuGraphExecDestroy(self._executable)


class Stopwatch:
    """A pair of events around some work on a stream."""

    def __init__(self, stream: Stream, enqueue: Callable[[], None]) -> None:
        self._events = [call("cuEventCreate", 0) for _ in range(2)]
        call("cuEventRecord", self._events[0], stream.handle)
        enqueue()
        call("cuEventRecord", self._events[1], stream.handle)

    def read_us(self) -> float:
        """Wait for the work. A stopwatch can be read once."""
        call("cuEventSynchronize", self._events[1])
        elapsed_ms: float = call("cuEventElapsedTime", *self._events)
        for event in self._events:
            call("cuEventDestroy", event)
        return elapsed_ms * 1e3
