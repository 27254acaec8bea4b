import importlib.util
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.isolation import isolate

ISOLATED = isolate()  # first of all: a process that has threads cannot enter a user namespace

from tests.support import Finished, missing_rig  # noqa: E402

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.pop("LIBTPU_INIT_ARGS", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of children would compile the package again

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    runtime = item.get_closest_marker("runtime")
    if (runtime or item.get_closest_marker("isolated")) and not ISOLATED:
        missing_rig("this system gives no private network namespace")
    if runtime and not importlib.util.find_spec("libtpu"):
        missing_rig("libtpu is not installed; it is the 'emulate' extra, on Linux x86-64")


@pytest.fixture
def cli(capfd):
    """Run the command in this process."""
    from mxtune.cli.main import main

    def run(*args):
        capfd.readouterr()
        status = main([str(arg) for arg in args])
        return Finished(args, status, *capfd.readouterr())

    return run
