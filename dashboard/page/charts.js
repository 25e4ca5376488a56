// The two charts of a series, drawn by Chart.js in the colours of the style sheet.
"use strict";

const SECONDS_PER_DAY = 86400;

function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

function line(label, tone, data, style = {}) {
  const paint = colour(tone);
  return { label, data, borderColor: paint, backgroundColor: paint, borderWidth: 2, ...style };
}

function drawLines(canvas, { labels, datasets, scales, tooltip, legend }) {
  Chart.getChart(canvas)?.destroy();
  Chart.defaults.color = colour("quiet");
  Chart.defaults.borderColor = colour("rule");
  Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
  new Chart(canvas, {
    type: "line",
    data: { labels, datasets },
    options: {
      animation: false,
      clip: false,
      maintainAspectRatio: false,
      interaction: { mode: "index", intersect: false },
      scales,
      plugins: { tooltip, legend: { display: legend, align: "end", labels: { boxHeight: 0 } } },
    },
  });
}

function drawHistory(canvas, { points }) {
  const edge = (sign) => points.map((p) => p.time && Math.max(0, p.time * (1 + sign * p.noise)));
  const band = { borderWidth: 0, pointRadius: 0, pointHoverRadius: 0 };
  const plainRadius = points.length > 60 ? 0 : 2.5;
  const oneDay = points.at(-1).run.seconds - points[0].run.seconds < SECONDS_PER_DAY;
  const times = points.map((point) => point.time).filter(Boolean);
  const describe = ({ time, noise, verdict }) =>
    `${formatTime(time)} ± ${(noise * 100).toFixed(1)}%${verdict ? `, ${verdict}` : ""}`;
  drawLines(canvas, {
    labels: points.map(({ run }) => (oneDay ? formatDate(run, 11, 19) : formatDate(run, 0, 10))),
    datasets: [
      line("median", "accent", points.map((point) => point.time), {
        pointRadius: points.map((point) => (point.verdict ? 5 : plainRadius)),
        pointBackgroundColor: points.map((point) => colour(toneOf(point.verdict) || "accent")),
        pointBorderWidth: 0,
      }),
      line("low", "wash", edge(-1), band),
      line("high", "wash", edge(+1), { ...band, fill: "-1" }),
    ],
    scales: {
      x: { ticks: { maxRotation: 0, autoSkipPadding: 24 }, grid: { display: false } },
      // Without some room, a change of 0.1% would fill the chart.
      y: {
        suggestedMin: Math.min(...times) * 0.97,
        suggestedMax: Math.max(...times) * 1.03,
        ticks: { callback: formatTime, maxTicksLimit: 6 },
      },
    },
    tooltip: {
      filter: (item) => item.datasetIndex === 0,
      callbacks: {
        title: ([item]) => item && formatRun(points[item.dataIndex].run),
        label: (item) => describe(points[item.dataIndex]),
      },
    },
    legend: false,
  });
}

// `family` holds the series that differ from `chosen` in `size` alone, in its ascending order.
function drawScaling(canvas, chosen, size, family) {
  const sizes = family.map((series) => series.dyn[size]);
  const against = (value) => family.map((series, i) => ({ x: sizes[i], y: value(series) || null }));
  const isRound = (value) => ["1", "2", "5"].includes(value.toExponential(3).split(".000")[0]);
  drawLines(canvas, {
    datasets: [
      line("time", "accent", against((series) => series.latest.time), {
        pointRadius: family.map((series) => (series === chosen ? 6 : 2.5)),
      }),
      line("floor", "quiet", against((series) => series.floor), {
        borderDash: [5, 4],
        pointRadius: 0,
      }),
    ],
    scales: {
      x: {
        type: "logarithmic",
        min: sizes[0],
        max: sizes.at(-1),
        afterBuildTicks: (axis) => (axis.ticks = sizes.map((value) => ({ value }))),
        ticks: { callback: (value) => String(value), maxRotation: 0 },
      },
      y: {
        type: "logarithmic",
        afterBuildTicks(axis) {
          const round = axis.ticks.filter((tick) => isRound(tick.value));
          if (round.length > 2) axis.ticks = round;
        },
        ticks: { callback: formatTime },
      },
    },
    tooltip: {
      callbacks: {
        title: ([item]) => `${size} = ${item.raw.x}`,
        label: (item) => `${item.dataset.label}: ${formatTime(item.raw.y)}`,
      },
    },
    legend: true,
  });
}
