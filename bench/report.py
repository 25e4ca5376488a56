"""Times `isobit report` on a made-up year of nightly runs, and Chromium opening the result."""

import argparse
import datetime
import json
import random
import resource
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from selenium import webdriver

ISOBIT = Path(__file__).parents[1] / "build" / "isobit"
RECORDED = Path(__file__).parents[1] / "tests" / "dashboard" / "data" / "h100" / "run1.json"


def write_runs(folder: Path, recorded: Path, runs: int, benchmarks: int) -> None:
    """Each benchmark is a renamed copy of a recorded one, so the files have their real size."""
    run = json.loads(recorded.read_text())
    by_name: dict[str, list[dict]] = {}
    for entry in run["benchmarks"]:
        by_name.setdefault(entry["run_name"], []).append(entry)
    originals = list(by_name.values())
    rng = random.Random(0)
    for day in range(runs):
        run["context"]["date"] = str(datetime.date(2025, 1, 1) + datetime.timedelta(days=day))
        run["benchmarks"] = []
        for number in range(benchmarks):
            copy, index = divmod(number, len(originals))
            drift = rng.gauss(1, 0.004)
            run["benchmarks"] += [
                entry
                | {key: f"copy{copy}_{entry[key]}" for key in ("name", "run_name")}
                | {"real_time": entry["real_time"] * drift}
                for entry in originals[index]
            ]
        # As long as indented JSON, and much faster to write.
        (folder / f"{day:04}.json").write_text(json.dumps(run, separators=(",\n   ", ": ")))


def seconds_to_open(report: Path) -> float:
    options = webdriver.ChromeOptions()
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage"):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as page:
        # Chromium goes on starting up after the driver returns, which is no cost of the page's.
        time.sleep(3)
        start = time.perf_counter()
        page.get(report.as_uri())
        page.execute_async_script("requestAnimationFrame(() => setTimeout(arguments[0]))")
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=365)
    parser.add_argument("--benchmarks", type=int, default=200)
    parser.add_argument("--like", type=Path, default=RECORDED, help="the run to copy entries from")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_runs(folder, arguments.like, arguments.runs, arguments.benchmarks)
        read = sum(file.stat().st_size for file in folder.iterdir())
        report = folder / "report.html"
        start = time.perf_counter()
        subprocess.run([ISOBIT, "report", folder, "-o", report], check=True)
        written = time.perf_counter() - start
        print(f"{read / 1e6:.0f} MB of runs, {report.stat().st_size / 1e6:.1f} MB of report")
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(f"written in {written:.2f} s, with {used.ru_utime + used.ru_stime:.2f} s of CPU")
        print(f"opened in {seconds_to_open(report):.2f} s")


if __name__ == "__main__":
    main()
