"""What one sandbox may use."""

from dataclasses import dataclass

from toolgym.errors import require_count

MIB = 2**20


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Threads count as processes. `output_mb` bounds each of a command's two streams, and a fetched file."""

    memory_mb: int = 1024
    processes: int = 64
    disk_mb: int = 128
    output_mb: int = 16

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require_count(name, value)
