"""Threads that overlap leave the process as they found it."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytensor
from threadpoolctl import threadpool_info, threadpool_limits

from pymc_gvi.objective.runtime import fit_settings


def test_the_first_thread_in_may_be_the_first_out():
    first_in, second_in, first_out = Event(), Event(), Event()

    def first():
        with fit_settings(), pytensor.config.change_flags(cxx=""):
            first_in.set()
            second_in.wait()
        first_out.set()

    def second():
        first_in.wait()
        with fit_settings(), pytensor.config.change_flags(cxx=""):
            second_in.set()
            first_out.wait()

    with pytensor.config.change_flags(cxx="a compiler"), threadpool_limits(2):
        before = threadpool_info()
        with ThreadPoolExecutor(2) as pool:
            for task in [pool.submit(first), pool.submit(second)]:
                task.result()
        assert pytensor.config.cxx == "a compiler"
        assert threadpool_info() == before
