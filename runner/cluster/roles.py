"""Which workers time, and which build."""

from dataclasses import dataclass

from tiletune.errors import TiletuneError
from tiletune.runner.cluster import remote
from tiletune.runner.cluster.crew import CONNECT_S, Crew
from tiletune.runner.device import Device

GPU_RESOURCE = "GPU"


@dataclass(frozen=True)
class Seat:
    """A GPU, as one worker sees it."""

    worker: str
    device: Device
    cublas: str | None

    @property
    def kind(self) -> tuple[object, ...]:
        """Times compare only between seats of one kind."""
        return (*self.device.kind, self.cublas)


class Roles:
    """Workers with the resource `GPU` time; if none has it, those that see a GPU do."""

    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self._declared = False
        crew.wait_for(lambda: crew.workers, "worker", CONNECT_S)
        surveys = crew.ask_each(list(crew.workers), remote.survey)
        for worker, survey in surveys.items():
            if isinstance(survey, TiletuneError):
                raise survey
            if survey.release != remote.release():
                raise TiletuneError(
                    f"the worker {worker} has {survey.release}, and this is {remote.release()}; "
                    f"install the same everywhere"
                )

    def seats(self) -> list[Seat]:
        """Of the workers that there are now. A latecomer that does not fit is passed over."""
        workers = self._crew.workers
        declared = [w for w, about in workers.items() if about["resources"].get(GPU_RESOURCE)]
        self._declared |= bool(declared)
        surveys = self._crew.ask_each(declared if self._declared else list(workers), remote.survey)
        return [
            Seat(worker, device, survey.cublas)
            for worker, survey in surveys.items()
            if isinstance(survey, remote.Survey) and survey.release == remote.release()
            for device in survey.devices
        ]

    def builders(self) -> list[str]:
        """The workers that do not time; if there are none, all."""
        timing = {seat.worker for seat in self.seats()}
        workers = list(self._crew.workers)
        return [worker for worker in workers if worker not in timing] or workers
