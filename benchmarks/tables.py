"""Times reading 500,000 rows of 30 full-precision floats, beside pandas in the same run.

fedkin's time covers all that it does before dealing: kinds, labels, clients, warnings and the data's digest.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from common import TURNS
from fedkin.data.loading import load
from fedkin.data.settings import Data

ROWS, COLUMNS = 500_000, 30


def seconds(work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def ours(path: Path) -> str:
    return load(Data(path, "y", "site")).digest


def main() -> None:
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(ROWS, COLUMNS))).add_prefix("x")
    frame = frame.assign(site=random.choice(list("abcd"), ROWS), y=random.integers(0, 2, ROWS))
    with tempfile.TemporaryDirectory() as folder:
        text, parquet = Path(folder, "t.csv"), Path(folder, "t.parquet")
        pyarrow.csv.write_csv(pa.table(frame), text, pyarrow.csv.WriteOptions(quoting_style="none"))
        frame.to_parquet(parquet)
        if ours(text) != ours(parquet):
            raise SystemExit("The two files were read differently.")
        for path, theirs in ((text, pd.read_csv), (parquet, pd.read_parquet)):
            turns = [[seconds(partial(read, path)) for read in (ours, theirs)] for _ in range(TURNS)]
            mine, peer = np.median(turns, 0)
            print(f"{path.suffix[1:]:8} fedkin {mine:.2f} s, pandas {peer:.2f} s: {mine / peer:.1f} times")


if __name__ == "__main__":
    main()
