"""The `report` and `compare` commands, and the report's page in Chromium, with no network."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

ISOBIT = Path(__file__).parents[2] / "build" / "isobit"
MARKUP = "</script><img src=x onerror=\"document.title='broken'\"><!--{{data}}"


def isobit(*arguments):
    return subprocess.run([ISOBIT, *arguments], capture_output=True, text=True, check=False)


def entries(kernel, tokens, time, **extra):
    common = {
        "name": f"{kernel}/F=bf16/T={tokens}",
        "time_unit": "us",
        "bindings": {"T": tokens},
        "dyn": ["T"],
        "schedule": "map threads=128 vector=8",
        "floor_us": tokens / 2,
        "output_hash": "aa",
        "candidates": {"map threads=64 vector=8": 2 * time, "map threads=128 vector=8": time},
    }
    return [common | {"real_time": time * scale} | extra for scale in (0.998, 1, 1.002)]


def write_run(path, day, sku, benchmarks):
    context = {"date": f"2026-01-{day:02}T03:00:00+01:00", "sku": sku, "commit": f"c{day}"}
    path.write_text(json.dumps({"context": context, "benchmarks": benchmarks}))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Twelve made-up nights, in files whose names sort against their dates."""
    folder = tmp_path_factory.mktemp("runs")
    for day in range(1, 13):
        benchmarks = [
            *entries("moe", 1, 10),
            *entries("moe", 8, 22 if day >= 10 else 20),
            *entries("moe", 64, 60 if day == 11 else 50),
            *entries("pad", 1, 5, output_hash="bb" if day == 12 else "aa"),
            *entries("accepted", 1, 9 if day >= 3 else 5),
        ]
        write_run(folder / f"{99 - day}.json", day, "H100", benchmarks)
    write_run(folder / "other.json", 5, "A100", entries("moe", 8, 40))
    return folder


@pytest.fixture(scope="module")
def browser():
    driver = shutil.which("chromedriver")
    if driver is None:
        pytest.skip("needs chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    for flag in (
        "--headless",
        "--no-sandbox",
        "--disable-dev-shm-usage",
        "--window-size=1400,1100",
    ):
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


@pytest.fixture
def show(browser, tmp_path):
    """Opens the report of some runs. A script error or a blocked request fails the test."""

    def open_report(*paths):
        result = isobit("report", *paths, "-o", tmp_path / "report.html")
        assert result.returncode == 0, result.stderr
        browser.get((tmp_path / "report.html").as_uri())
        return browser

    yield open_report
    assert browser.get_log("browser") == []


def table(page, section):
    return page.execute_script(
        "return [...document.querySelectorAll(arguments[0])]"
        ".map((row) => [...row.cells].map((cell) => cell.textContent))",
        f"#{section} tbody tr:not(.group)",
    )


def chart(page, figure):
    return page.execute_script(
        "const { datasets } = Chart.getChart(document.querySelector(arguments[0])).data;"
        "return Object.fromEntries(datasets.map((set) => [set.label, [...set.data]]))",
        f"#{figure} canvas",
    )


def text(page, selector):
    return page.find_element(By.CSS_SELECTOR, selector).text


def test_open_regressions_come_first(show, runs):
    page = show(runs)
    assert text(page, "main h2") == "2 regressions"
    bits, slower = table(page, "regressions")
    assert bits[:4] == ["bits changed", "pad/F=bf16/T=1", "H100", "2026-01-12 02:00 · c12"]
    assert slower[:4] == ["slower", "moe/F=bf16/T=8", "H100", "2026-01-10 02:00 · c10"]
    assert slower[4:7] == ["20 µs", "22 µs", "+10.0%"]


def test_a_change_that_was_undone_is_not_blamed_for_a_later_one(show, tmp_path):
    for day, (time, bits) in enumerate([(20, "aa"), (22, "bb"), (20, "aa"), (40, "cc")], 1):
        benchmarks = entries("moe", 1, time) + entries("pad", 1, 5, output_hash=bits)
        write_run(tmp_path / f"{day}.json", day, "H100", benchmarks)
    rows = table(show(tmp_path), "regressions")
    assert [(row[0], row[3][-2:]) for row in rows] == [("bits changed", "c4"), ("slower", "c4")]


def test_a_row_shows_its_history_scaling_and_candidates(show, runs):
    page = show(runs)
    page.find_elements(By.CSS_SELECTOR, "#regressions tbody tr")[1].send_keys(Keys.ENTER)
    history = chart(page, "history")
    assert history["median"] == [20] * 9 + [22] * 3
    assert history["low"][0] < 20 < history["high"][0]
    scaling = chart(page, "scaling")
    assert [(point["x"], point["y"]) for point in scaling["time"]] == [(1, 10), (8, 22), (64, 50)]
    assert [point["y"] for point in scaling["floor"]] == [0.5, 4, 32]
    assert [row[:2] for row in table(page, "candidates")] == [
        ["in use", "22 µs"],
        ["map threads=64", "44 µs"],
    ]
    page.refresh()
    assert text(page, "#detail h2") == "moe/F=bf16/T=8"


def test_filters(show, runs):
    page = show(runs)
    page.find_element(By.ID, "filter").send_keys("MOE t=8")
    assert [row[1] for row in table(page, "benchmarks")] == ["40 µs", "22 µs"]
    Select(page.find_element(By.ID, "sku")).select_by_value("A100")
    assert text(page, "#regressions h2") == "No regressions under this filter"
    assert chart(page, "history")["median"] == [40]
    page.find_element(By.ID, "filter").send_keys("x")
    assert text(page, "#benchmarks h2") == "0 of 6 benchmarks"


def test_markup_stays_text(show, tmp_path):
    marked = {"name": MARKUP, "schedule": "<b>", "candidates": {MARKUP: 1}}
    failed = entries("k", 1, 1, name="failed", error_occurred=True, error_message=MARKUP)
    write_run(tmp_path / "run.json", 1, MARKUP, entries("k", 1, 1, **marked) + failed)
    page = show(tmp_path / "run.json")
    assert table(page, "regressions")[0][-1] == MARKUP
    page.find_element(By.CSS_SELECTOR, "#benchmarks .group + tr").click()
    assert text(page, "#detail h2") == table(page, "candidates")[0][0] == MARKUP
    assert page.find_elements(By.TAG_NAME, "img") == []
    assert page.title == "isobit benchmarks"


def luminance(css_colour):
    channels = [int(part) / 255 for part in css_colour.strip("rgba()").split(",")[:3]]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_contrast_in_both_schemes(show, runs, scheme, tmp_path):
    page = show(runs)
    feature = {"name": "prefers-color-scheme", "value": scheme}
    page.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [feature]})
    page.save_screenshot(tmp_path / f"{scheme}.png")

    def brightness(selector, style):
        found = page.find_element(By.CSS_SELECTOR, selector)
        return luminance(found.value_of_css_property(style)) + 0.05

    card = brightness("section", "background-color")
    assert (card > 0.5) == (scheme == "light")
    for selector in ("td.name", "td.bad", "td.good", "td.quiet"):
        ink = brightness(selector, "color")
        assert max(ink, card) / min(ink, card) >= 4.5, selector


def test_compare_exit_status(runs):
    assert isobit("compare", runs / "98.json", runs / "97.json").returncode == 0
    slower = isobit("compare", runs / "90.json", runs / "89.json", "--json")
    assert slower.returncode == 1
    assert json.loads(slower.stdout)["benchmarks"][0]["name"] == "moe/F=bf16/T=8"
    assert isobit("compare", runs / "90.json", runs / "89.json", "--threshold=15%").returncode == 0
    assert isobit("compare", runs / "90.json", runs / "89.json", "--threshold=a").returncode == 2
    assert isobit("compare", runs / "90.json", runs / "absent.json").returncode == 2


def test_a_report_never_replaces_a_run(runs):
    before = (runs / "90.json").read_bytes()
    assert isobit("report", "-o", runs / "90.json", runs / "89.json").returncode == 2
    assert (runs / "90.json").read_bytes() == before


def test_one_changed_bit_of_a_kernel_fails_the_gate(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOBIT_CACHE_DIR", str(tmp_path / "cache"))
    for name, flip in (("old", 0), ("same", 0), ("new", 1)):
        (tmp_path / "copy.kern").write_text(
            "kernel copy(x: i32[dyn N]) -> (y: i32[N]) {"
            f"  y[i] = i32(x[i] ^ (if i == 777 then {flip} else 0)) }}"
        )
        options = ["--set", "N=4096", "--device", "cpu", "--repetitions", "1"]
        result = isobit("bench", tmp_path / "copy.kern", *options, "-o", tmp_path / f"{name}.json")
        assert result.returncode == 0, result.stderr
    for name, changed in (("same", False), ("new", True)):
        result = isobit("compare", tmp_path / "old.json", tmp_path / f"{name}.json")
        assert ("bits changed" in result.stdout) == changed
    assert result.returncode == 1
