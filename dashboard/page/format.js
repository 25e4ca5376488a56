// Numbers and runs as text, and elements whose text is never read as markup.
"use strict";

function formatTime(microseconds) {
  if (microseconds === null) return "";
  const units = [[1e6, 1e6, "s"], [1e3, 1e3, "ms"], [0.1, 1, "µs"], [0, 1e-3, "ns"]];
  const [, scale, unit] = units.find(([least]) => Math.abs(microseconds) >= least);
  return `${Number((microseconds / scale).toPrecision(4))} ${unit}`;
}

function formatChange(before, after) {
  if (!before || !after) return "";
  const percent = (after / before - 1) * 100;
  return `${percent < 0 ? "−" : "+"}${Math.abs(percent).toFixed(1)}%`;
}

function formatCount(count, noun) {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

// "2026-01-31 12:00:00" in UTC, cut to [first, last). A run with no date goes by its file's name.
function formatDate(run, first = 0, last = 16) {
  if (run.seconds === null) return run.file;
  return new Date(run.seconds * 1000).toISOString().replace("T", " ").slice(first, last);
}

function formatRun(run) {
  return [formatDate(run), run.commit.slice(0, 12)].filter(Boolean).join(" · ");
}

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function cell(className, ...children) {
  return element("td", className, ...children);
}

// A name that may wrap before each slash.
function nameCell(name) {
  return cell("name", ...name.split(/(?=\/)/).flatMap((part) => [part, element("wbr", "")]));
}

// Of "mma rows=8 stages=4 | map threads=64", the routes and knobs that `other` doesn't share.
function formatDifference(schedule, other) {
  const otherStages = other.split(" | ").map((stage) => stage.split(" "));
  const stages = schedule.split(" | ").map((stage, i) => {
    const [route, ...knobs] = stage.split(" ");
    const shared = otherStages[i]?.[0] === route ? otherStages[i] : [];
    if (stage === shared.join(" ")) return "same";
    return [route, ...knobs.filter((knob) => !shared.includes(knob))].join(" ");
  });
  return stages.join(" | ");
}

function toneOf(verdict) {
  if (!verdict) return "";
  return verdict === "faster" ? "good" : "bad";
}
