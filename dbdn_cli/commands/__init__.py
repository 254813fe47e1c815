"""One file per command: parse, call, print. Library imports are lazy, to keep --help fast."""
