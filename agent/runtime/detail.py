"""Answers the `detail` query in the upgrade worker, from threads that no clip waits for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from agent.errors import InvalidStateError
from agent.model.types import Prediction
from agent.runtime.camera import CameraSession
from agent.runtime.clock import get_uptime
from agent.runtime.inference import StreamContext
from agent.utils.concurrency import DaemonThreadExecutor, RequestLimiter

if TYPE_CHECKING:
    from agent.upgrade.worker_client import WorkerClient

MAX_PENDING_REQUESTS = 4


@dataclass(frozen=True, slots=True, eq=False)
class _PendingRequest:
    camera: CameraSession
    context: StreamContext
    start_uptime: float


class DetailService:
    def __init__(self, worker: WorkerClient) -> None:
        self._worker = worker
        self._limiter = RequestLimiter(MAX_PENDING_REQUESTS, "detail queries")
        self._requests: set[_PendingRequest] = set()

    async def add_detail(self, camera: CameraSession, prediction: Prediction) -> Prediction:
        """Return `prediction`, extended by what the camera's latest frame shows. A pause or an outage cancels it."""
        from agent.upgrade.worker_client import RequestCancelledError

        if camera.latest_frame is None:
            raise InvalidStateError(f"There is no picture from {camera.name}. Ask again once it is narrated.")
        request = _PendingRequest(camera, camera.context, get_uptime())

        def is_cancelled() -> bool:
            return request not in self._requests or camera.context is not request.context

        # Each request has its own thread, so that a cancelled one ends without waiting for those before it.
        with self._limiter, DaemonThreadExecutor("detail") as thread:
            self._requests.add(request)
            try:
                return await thread.submit(self._worker.request_detail, prediction, camera.latest_frame, is_cancelled)
            except RequestCancelledError:
                raise InvalidStateError(
                    "The camera was paused or went offline, or the time of the query was erased. Ask again."
                ) from None
            finally:
                self._requests.discard(request)

    def cancel_requests(self, is_erased: Callable[[str, float], bool]) -> None:
        """Cancel each request for whose camera name and start uptime `is_erased` returns True."""
        self._requests = {item for item in self._requests if not is_erased(item.camera.name, item.start_uptime)}
