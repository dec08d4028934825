import gc
import os

import pytest

# The tests run in parallel on small arrays, where BLAS threads only get in each other's way.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "agg")


def pytest_collection_finish():
    import pytensor

    # Graphs set off many collections, each of which would walk all the imported modules.
    gc.freeze()
    gc.set_threshold(50_000)
    # The C code that PyMC 5 compiles here takes longer to optimise than to run.
    pytensor.config.gcc__cxxflags += " -O0"


@pytest.fixture(autouse=True)
def close_figures():
    from matplotlib import pyplot

    yield
    pyplot.close("all")


@pytest.fixture(autouse=True)
def compiler_is_left_alone():
    """Without it, a later pm.sample would run in Python, over a hundred times slower."""
    import pytensor

    before = pytensor.config.cxx
    yield
    assert pytensor.config.cxx == before
