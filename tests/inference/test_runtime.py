"""Threads that overlap leave the process as they found it."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytensor
from threadpoolctl import threadpool_info, threadpool_limits

from pymc_gvi.inference.runtime import fit_settings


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

    # A limit held by this thread would keep the others from setting theirs, and so hide a fault.
    with ThreadPoolExecutor(1) as setter:
        original = setter.submit(threadpool_limits, 2).result()
    with pytensor.config.change_flags(cxx="a compiler"):
        before = threadpool_info()
        with ThreadPoolExecutor(2) as pool:
            for task in [pool.submit(first), pool.submit(second)]:
                task.result()
            after = threadpool_info()
        assert pytensor.config.cxx == "a compiler"
    with original:
        assert after == before
