"""A batch holds only the rows that it is working on."""

import csv
import json
import subprocess
import sys
from pathlib import Path

from support import REPO

# Its own high-water mark: `ru_maxrss` would start from that of the process that ran it.
MEASURED = f"""
import pathlib, re, sys
sys.path.insert(0, {str(REPO)!r})
import prometheus
code = prometheus.main(sys.argv[1:])
pathlib.Path("peak").write_text(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
sys.exit(code)
"""


def peak_megabytes(rows):
    """The most memory that a batch takes for so many rows of 2 kB. They must all come out, in order."""
    with open("in.csv", "w", newline="") as table:
        writer = csv.writer(table)
        writer.writerow(["id", "review"])
        writer.writerows([number, 'Good, "really".\n' * 125] for number in range(rows))
    words = ["batch", "in.csv", "--model", "echo", "--template", "Rate {id}: {review}"]
    with open("out.jsonl", "w+") as results:
        subprocess.run([sys.executable, "-c", MEASURED, *words], stdout=results, check=True, timeout=600)
        results.seek(0)
        assert [int(json.loads(line)["id"]) for line in results] == list(range(rows))
    return int(Path("peak").read_text()) / 1024


def test_ten_times_the_rows_take_no_more_memory():
    few, many = peak_megabytes(1_000), peak_megabytes(10_000)
    print(f"{few:.1f} MB for 1,000 rows, {many:.1f} MB for 10,000")

    assert many < few + 5  # The larger table alone is 23 MB.
