"""Fuzzes the readers of real sites' orders, answers and packs. It needs `pip install atheris`.

Anything malformed must get a refusal, within 10 seconds and 2 GB. Each kind of failure is printed once.
"""

import argparse
import os
import resource
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import atheris
import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

SHARES = {"at_site": 0.4, "one_answer": 0.1, "at_analyst": 0.5}
"""Each reader's share of the time. The last takes a whole study for each damaged answer."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    seconds = parser.parse_args().seconds
    folder = tempfile.TemporaryDirectory()
    os.chdir(folder.name)
    with atheris.instrument_imports(include=["fedkin.sites", "fedkin.storage.packs", "fedkin_pipelines.site_agent"]):
        import mutations

    readers = mutations.Readers(pytest.MonkeyPatch())
    tries, spent, failures = Counter(), Counter(), Counter()
    began = time.monotonic()
    slowest = 0.0

    def try_one(data: bytes) -> None:
        nonlocal slowest
        provider = atheris.FuzzedDataProvider(data)
        reader = min(SHARES, key=lambda name: spent[name] / SHARES[name])
        start = time.monotonic()
        try:
            getattr(readers, reader)(lambda count: provider.ConsumeIntInRange(0, count - 1))
        except Exception:
            text = "\n".join(traceback.format_exc().strip().splitlines()[-7:])
            place = reader, text.rpartition('File "')[2].partition("\n")[0]
            failures[place] += 1
            if failures[place] == 1:
                print(f"--- {reader}\n{text[-900:]}", flush=True)
        tries[reader] += 1
        spent[reader] += time.monotonic() - start
        slowest = max(slowest, time.monotonic() - start)
        if time.monotonic() > began + seconds:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            print(f"{dict(tries)}, {failures.total()} failed, slowest {slowest:.1f} s, peak {peak:.2f} GB", flush=True)
            folder.cleanup()
            os._exit(bool(failures))

    corpus = Path("corpus")
    corpus.mkdir()
    for number in range(3000):
        (corpus / str(number)).write_bytes(os.urandom(16))
    atheris.Setup(
        [sys.argv[0], str(corpus), "-max_len=32", "-timeout=10", "-rss_limit_mb=2048", "-verbosity=0"], try_one
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main()
