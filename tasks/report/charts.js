"use strict";
// Draws the charts that charts.py describes. Names come from users' files, so they only ever become text nodes.

const MARGIN = { left: 58, right: 14, top: 12, bottom: 36 };

const short = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 }).format;
const whole = new Intl.NumberFormat("en").format;
const scaled = (base, units) => (value) => {
  const step = Math.max(0, Math.min(units.length - 1, Math.floor(Math.log(value) / Math.log(base) + 1e-9)));
  return `${short(value / base ** step)} ${units[step]}`;
};
// `span`, the length of the axis, is given for a tick, which has less room than a tooltip.
const FORMATS = {
  count: (value, span) => {
    if (span && value > 9999 && value % 1024 === 0) return scaled(1024, ["", "Ki", "Mi", "Gi"])(value);
    return Number.isInteger(value) ? whole(value) : short(value);
  },
  bytes: scaled(1024, ["B", "KiB", "MiB", "GiB"]),
  us: scaled(1000, ["µs", "ms", "s"]),
  seconds: (value) => `${short(value)} s`,
  percent: (value) => `${short(value)}%`,
  date: (value, span = 0) => new Date(value * 1000).toISOString().replace("T", " ").slice(...(span > 4e5 ? [0, 10] : [5, 16])),
};

function add(parent, tag, attributes = {}, text = "") {
  const inSvg = tag === "svg" || parent instanceof SVGElement;
  const element = inSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function steps(low, high, step) {
  const first = Math.ceil(low / step - 1e-9);
  return Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, index) => (first + index) * step);
}

function ticks(axis, low, high, base) {
  if (axis.unit === "date") {
    const periods = [60, 600, 3600, 6 * 3600, 86400, 7 * 86400, 30 * 86400, 91 * 86400, 365 * 86400];
    return steps(low, high, periods.find((period) => (high - low) / period < 5) ?? periods.at(-1));
  }
  if (axis.log && high / low >= 4) {
    const [from, to] = [low, high].map((value) => Math.log(value) / Math.log(base));
    if (base === 2 || to - from > 2) return steps(from, to, Math.ceil((to - from) / 5.01)).map((power) => base ** power);
    const round = steps(Math.floor(from), to, 1).flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));
    return round.filter((value) => value >= low && value <= high);
  }
  const decade = 10 ** Math.floor(Math.log10((high - low) / 5));
  return steps(low, high, [1, 2, 5, 10].map((digit) => digit * decade).find((step) => (high - low) / step <= 5.5));
}

// A function from values to pixels, with the ticks for it.
function scale(axis, values, start, end, base) {
  const [into, back] = axis.log ? [Math.log, Math.exp] : [Number, Number];
  const fromZero = !axis.log && !["date", "percent"].includes(axis.unit);
  let [low, high] = [Math.min(...values), Math.max(...values)].map((value) => into(value));
  const room = (high - low) * 0.04 || (axis.log ? 0.1 : 1);
  [low, high] = [fromZero ? 0 : low - room, high + room];
  const place = (value) => (start + ((into(value) - low) / (high - low)) * (end - start)).toFixed(1);
  return Object.assign(place, { ticks: ticks(axis, back(low), back(high), base), span: back(high) - back(low) });
}

function pointsOf(series) {
  const points = series.x.map((x, at) => {
    const [y, spread, old] = [series.y[at], series.spread[at], series.old[at]];
    const reach = 1 + (spread ?? 0) / 200;
    return { x, y, spread, old, low: y / reach, high: y * reach };
  });
  return points.filter((point) => point.y !== null);
}

function drawAxes(svg, chart, x, y, width, height) {
  const floor = height - MARGIN.bottom;
  for (const tick of y.ticks) {
    add(svg, "line", { class: "grid", x1: MARGIN.left, x2: width - MARGIN.right, y1: y(tick), y2: y(tick) });
    add(svg, "text", { x: MARGIN.left - 6, y: y(tick), dy: 4, "text-anchor": "end" }, FORMATS[chart.y.unit](tick));
  }
  for (const tick of x.ticks) {
    add(svg, "line", { class: "grid", x1: x(tick), x2: x(tick), y1: MARGIN.top, y2: floor });
    add(svg, "text", { x: x(tick), y: floor + 14, "text-anchor": "middle" }, FORMATS[chart.x.unit](tick, x.span));
  }
  add(svg, "text", { x: (MARGIN.left + width - MARGIN.right) / 2, y: height - 7, "text-anchor": "middle" }, chart.x.label);
  const turned = `translate(6 ${(MARGIN.top + floor) / 2}) rotate(-90)`;
  add(svg, "text", { transform: turned, "text-anchor": "middle" }, chart.y.label);
}

function drawSeries(group, chart, series, points, x, y) {
  const path = (some, key) => some.map((point) => `${x(point.x)},${y(point[key])}`).join(" ");
  if (series.style !== "dots") {
    add(group, "polygon", { class: "band", points: `${path(points, "high")} ${path([...points].reverse(), "low")}` });
    add(group, "polyline", { class: "old", points: path(points.filter((point) => point.old), "old") });
    add(group, "polyline", { class: series.style, points: path(points, "y") });
  }
  for (const point of series.style === "limit" ? [] : points) {
    const said = [
      `${FORMATS[chart.x.unit](point.x)}: ${FORMATS[chart.y.unit](point.y)} ${chart.y.label}`.trim(),
      point.spread == null ? "" : `spread ${point.spread}%`,
      point.old ? `was ${FORMATS[chart.y.unit](point.old)}` : "",
    ];
    const dot = add(group, "circle", { class: series.style === "dots" ? "dots" : "", cx: x(point.x), cy: y(point.y) });
    dot.setAttribute("r", series.style === "line" && points.length > 30 ? 1.3 : 2.6);
    add(dot, "title", {}, said.filter(Boolean).join(", "));
  }
}

function draw(holder, chart, shown, width) {
  holder.replaceChildren();
  const height = Math.min(300, Math.round(width * 0.55));
  const lists = shown.map(pointsOf);
  const points = lists.flat();
  const svg = add(holder, "svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": chart.title });
  const x = scale(chart.x, points.map((point) => point.x), MARGIN.left, width - MARGIN.right, 2);
  const heights = points.flatMap((point) => [point.low, point.high, point.old ?? point.y]);
  const y = scale(chart.y, heights, height - MARGIN.bottom, MARGIN.top, 10);
  drawAxes(svg, chart, x, y, width, height);
  shown.forEach((series, index) => {
    const style = `color: var(${series.style === "limit" ? "--text" : `--series-${index}`})`;
    drawSeries(add(svg, "g", { style }), chart, series, lists[index], x, y);
    if (series.name && chart.chosen === null) {
      const entry = add(holder, "p", { class: "legend" });
      add(entry, "i", { style });
      entry.append(series.name);
    }
  });
}

// All widths are read before anything is drawn, so that the page is laid out once.
const figures = [...document.querySelectorAll(".chart")].map((figure) => [figure, Math.max(300, figure.clientWidth - 24)]);
for (const [figure, width] of figures) {
  const data = figure.querySelector("script");
  const chart = JSON.parse(data.textContent);
  const holder = figure.insertBefore(document.createElement("div"), data);
  if (chart.chosen !== null) {
    const menu = figure.insertBefore(document.createElement("select"), holder);
    menu.setAttribute("aria-label", `Curve of ${chart.title}`);
    for (const series of chart.series) add(menu, "option", {}, series.name);
    menu.selectedIndex = chart.chosen;
    menu.addEventListener("change", () => draw(holder, chart, [chart.series[menu.selectedIndex]], width));
  }
  draw(holder, chart, chart.chosen === null ? chart.series : [chart.series[chart.chosen]], width);
}
