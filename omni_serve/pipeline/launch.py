"""What the supervisor hands a new worker."""

import msgspec

from omni_serve.pipeline.config import PipelineConfig


class Launch(msgspec.Struct, frozen=True):
    process: str
    sockets: str  # the folder of the mailboxes
    config: PipelineConfig
    networks: dict[str, str]  # stage name to "module:Class"
    budgeted: bool  # whether an earlier worker has budgeted this device
    json_logs: bool
