"""A folder mounted as a bucket is: through rclone, with no folder renames or appends, and locks that bind one mount."""

import os
import subprocess
from contextlib import contextmanager

import pytest

from support.launchers import need, until


def mount_command(bucket, mount_point):
    need("rclone", "fusermount3", root=True)
    if not os.path.exists("/dev/fuse"):
        pytest.skip("this kernel has no FUSE")
    caches = ["--dir-cache-time=0s", "--attr-timeout=0s"]
    return ["rclone", "mount", "--config=", "--disable=DirMove", *caches, bucket, mount_point]


@contextmanager
def mounted(bucket, mount_point):
    mount_point.mkdir()
    with subprocess.Popen(mount_command(bucket, mount_point)) as rclone:
        try:
            until(lambda: mount_point.is_mount() or rclone.poll() is not None)
            assert mount_point.is_mount()
            yield mount_point
        finally:
            subprocess.run(["fusermount3", "-uz", mount_point], check=False)
            rclone.kill()
