"""For every process that the tests start: Python's last collection takes half a second with torch
loaded, and frees nothing that matters."""

import atexit
import gc

atexit.register(gc.freeze)
gc.set_threshold(20_000)
