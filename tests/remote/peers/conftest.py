"""These tests exist only under `loopback-only`, where test_peers.py starts them."""

import os

collect_ignore_glob = [] if os.environ.get("TOOLGYM_LOOPBACK_ONLY") else ["test_*.py"]
