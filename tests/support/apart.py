"""Runs tests in a second process that has the stand-in device, since a torch device cannot be taken away again."""

import functools
import gc
import importlib
import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import cloudpickle
import pytest
import torch

STAND_IN = "standin"
ON_STAND_IN = {"cluster.device": STAND_IN}


def counting():
    """Count what a block asks of the stand-in. Only a test that runs `on_stand_in` may call this."""
    return importlib.import_module("stand_in").counting()


def _start():
    importlib.import_module("stand_in")
    torch.set_num_threads(1)
    gc.set_threshold(50_000)
    os.fsync = lambda _: None


@functools.cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)


def _call(message, folder, environment):
    """Return the test's traceback if it fails, since not every exception can be pickled."""
    os.chdir(folder)
    os.environ.update(environment)
    try:
        cloudpickle.loads(message)()
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return None


def on_stand_in(test):
    """Have a test run in that process, in its own working folder. It can take parameters, but no fixtures."""

    @functools.wraps(test)
    def in_other_process(**parameters):
        message = cloudpickle.dumps(functools.partial(test, **parameters))
        try:
            failure = _process().submit(_call, message, os.getcwd(), dict(os.environ)).result()
        except BrokenProcessPool:
            _process.cache_clear()
            failure = "The process ended, as it does on any exception in a backward pass on the stand-in."
        if failure:
            pytest.fail(failure, pytrace=False)

    return in_other_process
