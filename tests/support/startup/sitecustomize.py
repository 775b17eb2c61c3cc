"""Runs first in every Python process that a test starts: conftest.py puts it on the path.

A gateway then gives each request that has no seed the same one, so no test passes or fails by luck.
"""

import secrets

secrets.randbits = lambda count: 1
