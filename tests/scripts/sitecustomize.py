"""Makes every Python process that a test starts quicker to start its workers, and to end."""

import atexit
import gc
import os

# Python's last collection takes half a second with torch loaded, and frees nothing that matters.
atexit.register(gc.freeze)
gc.set_threshold(20_000)

if "PACELINE_TEST_FORK_SERVER" in os.environ:
    import subprocess

    import fork_client

    subprocess.Popen = fork_client.Popen
