"""Decides which of a cluster's workers time kernels, and which build them."""

from dataclasses import dataclass

from tiletune.errors import TiletuneError
from tiletune.runner.cluster import remote
from tiletune.runner.cluster.connection import CONNECT_S, ClusterConnection
from tiletune.runner.device import Device

GPU_RESOURCE = "GPU"


@dataclass(frozen=True)
class GpuSlot:
    """A GPU, and the Dask worker that reaches it."""

    worker: str
    device: Device
    cublas: str | None

    @property
    def kind(self) -> tuple[object, ...]:
        """The GPU's model, driver and cuBLAS. Times are comparable only within one kind."""
        return (*self.device.kind, self.cublas)


class WorkerRoles:
    """Workers with the resource `GPU` time; if none has it, those that see a GPU do.

    An unsuitable worker is an error at the start, and is passed over if it joins later.
    """

    def __init__(self, connection: ClusterConnection) -> None:
        self._connection = connection
        self._declared = False
        connection.wait_for(lambda: connection.workers, "worker", CONNECT_S)
        surveys = connection.ask_each(list(connection.workers), remote.survey)
        timing = self._allowed_to_time()
        for worker, survey in surveys.items():
            if isinstance(survey, TiletuneError):
                raise survey
            if survey.release != remote.release():
                raise TiletuneError(
                    f"the worker {worker} has {survey.release}, and this is {remote.release()}; "
                    f"install the same everywhere"
                )
            if survey.unusable is not None and worker in timing:
                raise TiletuneError(f"on the worker {worker}: {survey.unusable}")

    def gpu_slots(self) -> list[GpuSlot]:
        """Return the GPUs of the workers that time now."""
        surveys = self._connection.ask_each(self._allowed_to_time(), remote.survey)
        return [
            GpuSlot(worker, device, survey.cublas)
            for worker, survey in surveys.items()
            if isinstance(survey, remote.Survey)
            and (survey.release, survey.unusable) == (remote.release(), None)
            for device in survey.devices
        ]

    def builders(self) -> list[str]:
        """Return the workers that do not time; if there are none, all."""
        timing = {slot.worker for slot in self.gpu_slots()}
        workers = list(self._connection.workers)
        return [worker for worker in workers if worker not in timing] or workers

    def _allowed_to_time(self) -> list[str]:
        workers = self._connection.workers
        declared = [w for w, about in workers.items() if about["resources"].get(GPU_RESOURCE)]
        self._declared |= bool(declared)
        return declared if self._declared else list(workers)
