// The report's tables, filters and selection. Only the selected series is charted, so the page
// opens as fast with a year of runs as with one.
"use strict";

const find = (selector) => document.querySelector(selector);
const byName = new Intl.Collator("en", { numeric: true }).compare;

const { runs, series: allSeries } = JSON.parse(find("#data").textContent);
for (const series of allSeries) {
  series.points = series.points.map(([run, time, noise, verdict]) => ({
    run: runs[run], time, noise, verdict,
  }));
  series.latest = series.points.at(-1);
  series.sku = series.latest.run.sku;
  series.link = `#${encodeURIComponent(series.sku)}/${encodeURIComponent(series.name)}`;
}
const sortedSeries = [...allSeries].sort((a, b) => byName(a.sku, b.sku) || byName(a.name, b.name));

let selected;
let shownRows = [];

function selectableRow(series, ...cells) {
  const row = element("tr", "", ...cells);
  const choose = () => {
    location.replace(series.link);
    select(series);
    find("#detail").scrollIntoView({ block: "nearest" });
  };
  row.tabIndex = 0;
  row.addEventListener("click", choose);
  row.addEventListener("keydown", (event) => event.key === "Enter" && choose());
  shownRows.push([series, row]);
  return row;
}

function regressionRow(series) {
  const { verdict, since, old_us: before, new_us: after, detail } = series.regression;
  return selectableRow(
    series,
    cell("bad", verdict),
    nameCell(series.name),
    cell("name", series.sku),
    cell("", formatRun(runs[since])),
    cell("number", formatTime(before)),
    cell("number", formatTime(after)),
    cell("number", formatChange(before, after)),
    cell("name quiet", detail),
  );
}

function benchmarkRow(series) {
  const { time, verdict } = series.latest;
  const before = series.points.slice(0, -1).findLast((point) => point.time)?.time;
  const ofTime = !verdict || verdict === "slower" || verdict === "faster";
  return selectableRow(
    series,
    nameCell(series.name),
    cell("number", formatTime(time)),
    cell("number", time && series.floor ? (time / series.floor).toFixed(2) : ""),
    cell(`number ${toneOf(verdict) || "quiet"}`, ofTime ? formatChange(before, time) : verdict),
  );
}

function skuRow(sku) {
  const heading = cell("", sku);
  heading.colSpan = 4;
  return element("tr", "group", heading);
}

function fillTable(section, rows) {
  const body = find(`${section} tbody`);
  body.replaceChildren();
  for (const row of rows) body.append(row);
  find(`${section} .scroll`).hidden = rows.length === 0;
}

function matchesFilters(series) {
  const sku = find("#sku").value;
  const text = `${series.name} ${series.sku}`.toLowerCase();
  const words = find("#filter").value.toLowerCase().split(/\s+/);
  return (!sku || sku === series.sku) && words.every((word) => text.includes(word));
}

function showTables() {
  const shown = sortedSeries.filter(matchesFilters);
  const regressed = allSeries.filter((series) => series.regression && matchesFilters(series));
  const filtered = shown.length < allSeries.length;
  shownRows = [];

  const heading = find("#regressions h2");
  const count = regressed.length ? formatCount(regressed.length, "regression") : "No regressions";
  heading.textContent = filtered ? `${count} under this filter` : count;
  heading.className = regressed.length ? "bad" : "good";
  fillTable("#regressions", regressed.map(regressionRow));

  find("#benchmarks h2").textContent =
    (filtered ? `${shown.length} of ` : "") + formatCount(allSeries.length, "benchmark");
  fillTable("#benchmarks", shown.flatMap((series, i) =>
    series.sku === shown[i - 1]?.sku
      ? [benchmarkRow(series)]
      : [skuRow(series.sku), benchmarkRow(series)]));

  select(shown.includes(selected) ? selected : (regressed[0] ?? shown[0]));
}

// The series whose names differ from this one's in the value of `size` alone.
function familyOf(series, size) {
  const rest = (other) =>
    other.name.split("/").filter((part) => !part.startsWith(`${size}=`)).join("/");
  const wanted = rest(series);
  return allSeries
    .filter((other) => other.sku === series.sku && other.dyn[size] > 0 && rest(other) === wanted)
    .sort((a, b) => a.dyn[size] - b.dyn[size]);
}

function showScaling(series) {
  const [size, family] = Object.keys(series.dyn)
    .map((name) => [name, familyOf(series, name)])
    .reduce((best, next) => (next[1].length > best[1].length ? next : best), ["", []]);
  find("#scaling").hidden = family.length < 2;
  if (family.length < 2) return;
  const axis = size === "T" ? "tokens" : size;
  find("#scaling figcaption").textContent = `Time against ${axis}, beside the hardware's floor`;
  drawScaling(find("#scaling canvas"), series, size, family);
}

function showCandidates(series) {
  const candidates = Object.entries(series.candidates).sort((a, b) => a[1] - b[1]);
  find("#candidates").hidden = candidates.length === 0;
  find("#candidates figcaption").textContent =
    "The tuner's candidates, by how they differ from the schedule in use";
  fillTable("#candidates", candidates.map(([schedule, time]) => {
    const bar = element("div", "");
    bar.style.width = `${(100 * time) / candidates.at(-1)[1]}%`;
    const inUse = schedule === series.schedule;
    const label = inUse ? "in use" : formatDifference(schedule, series.schedule);
    const row = element(
      "tr", "", cell("name", label), cell("number", formatTime(time)), cell("bar", bar));
    row.title = schedule;
    row.setAttribute("aria-current", inUse);
    return row;
  }));
}

function select(series) {
  selected = series;
  for (const [own, row] of shownRows) row.setAttribute("aria-current", own === series);
  find("#detail").hidden = !series;
  if (!series) return;
  const { run } = series.latest;
  find("#detail h2").textContent = series.name;
  find("#detail p").textContent = [
    run.device || series.sku,
    run.driver,
    series.schedule,
    series.hash && `output ${series.hash.slice(0, 12)}`,
  ].filter(Boolean).join(" · ");
  drawHistory(find("#history canvas"), series);
  showScaling(series);
  showCandidates(series);
}

function followLink() {
  const linked = allSeries.find((series) => series.link === location.hash);
  if (linked && linked !== selected) select(linked);
}

function start() {
  const skus = new Set(sortedSeries.map((series) => series.sku));
  for (const sku of skus) find("#sku").append(new Option(sku, sku));
  find("#summary").textContent =
    `${formatCount(runs.length, "run")} on ${formatCount(skus.size, "SKU")}. ` +
    `Latest: ${formatRun(runs.at(-1))}. Dates are in UTC.`;
  find("#filter").addEventListener("input", showTables);
  find("#sku").addEventListener("change", showTables);
  window.addEventListener("hashchange", followLink);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => select(selected));
  showTables();
  followLink();
}

start();
