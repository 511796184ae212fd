"""The opmesh worker: a supervisor, and a process with an engine for each client."""

import opmesh_runtime  # noqa: F401  # It sets what gRPC reads when that is first imported.
