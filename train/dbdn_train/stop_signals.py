"""The signals on which a run saves a checkpoint and stops."""

import signal

# Windows has no SIGHUP.
STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]
