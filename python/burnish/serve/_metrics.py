"""What the server counts for Prometheus. No label holds text from a request."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_ROWS = tuple(2**power for power in range(11))


class Metrics:
    """The metrics of one server, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "burnish_requests", "Inference requests, by HTTP status.", ["status"], registry=registry
        )
        self.seconds = Histogram(
            "burnish_request_seconds",
            "The time from a successful inference request's headers to its answer.",
            buckets=SECONDS,
            registry=registry,
        )
        self.batch_rows = Histogram(
            "burnish_batch_rows",
            "The rows of the requests that ran together.",
            buckets=_ROWS,
            registry=registry,
        )
        self.queued = Gauge(
            "burnish_queued_requests", "The requests that wait in the queue.", registry=registry
        )
