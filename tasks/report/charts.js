// Draws the charts that charts.py describes. A chart's choice is `KEY`, the index of the series that it shows.

const MARGIN = { left: 68, right: 16, top: 22, bottom: 38 };
// The width of one character of a tick's label, in pixels.
const CHARACTER = 6.8;
const MARKS = { software: "S", accepted: "A", retraction: "R" };

const four = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 }).format;
const whole = new Intl.NumberFormat("en").format;
const scaled = (base, units) => (value) => {
  const step = Math.max(0, Math.min(units.length - 1, Math.floor(Math.log(value) / Math.log(base) + 1e-9)));
  return `${four(value / base ** step)} ${units[step]}`;
};
const FORMATS = {
  count: (value) => (Number.isInteger(value) ? whole(value) : four(value)),
  bytes: scaled(1024, ["B", "KiB", "MiB", "GiB"]),
  us: scaled(1000, ["µs", "ms", "s"]),
  ratio: (value) => `${four(value)}×`,
};

function multiples(low, high, step) {
  const first = Math.ceil(low / step - 1e-9);
  return Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, index) => (first + index) * step);
}

// At least two round values between `low` and `high`.
function roundTicks(low, high, log) {
  if (log && high / low >= 10) {
    const [from, to] = [low, high].map(Math.log10);
    if (to - from > 2.2) return multiples(from, to, Math.ceil((to - from) / 5.01)).map((power) => 10 ** power);
    const round = multiples(Math.floor(from), to, 1).flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));
    return round.filter((value) => value >= low && value <= high);
  }
  const decade = 10 ** Math.floor(Math.log10((high - low) / 5));
  return multiples(low, high, [1, 2, 5, 10].map((digit) => digit * decade).find((step) => (high - low) / step <= 5.5));
}

// A function from values to pixels. An axis of times spans at least `least`, so that noise looks like noise.
function scale(axis, values, start, end, least = 0) {
  const [into, back] = axis.log ? [Math.log, Math.exp] : [Number, Number];
  let [low, high] = [Math.min(...values), Math.max(...values)].map((value) => into(value));
  const room = Math.max((high - low) * 0.04, (least - high + low) / 2) || 0.1;
  [low, high] = [axis.log || axis.unit === "run" ? low - room : 0, high + room];
  const place = (value) => start + ((into(value) - low) / (high - low)) * (end - start);
  return Object.assign(place, { ticks: roundTicks(back(low), back(high), axis.log) });
}

// Of some values in ascending order, those whose labels have room. The first and the last are always among them.
function spacedTicks(values, x, label, width) {
  const boxes = values.map((value) => {
    const [text, half] = [label(value), (label(value).length * CHARACTER) / 2];
    return { value, text, half, centre: Math.max(half, Math.min(width - half, x(value))) };
  });
  const apart = (left, right) => left.text !== right.text && right.centre - left.centre > left.half + right.half + 18;
  const kept = boxes.slice(0, 1);
  for (const box of boxes.slice(1, -1)) if (apart(kept.at(-1), box) && apart(box, boxes.at(-1))) kept.push(box);
  return boxes.length > 1 ? [...kept, boxes.at(-1)] : kept;
}

class Chart {
  constructor(figure) {
    const data = figure.querySelector("script");
    Object.assign(this, { marked: [] }, JSON.parse(data.textContent));
    this.runs = this.x.unit === "run" && JSON.parse(document.getElementById(figure.closest("[data-runs]").dataset.runs).textContent);
    const body = figure.insertBefore(document.createElement("div"), data);
    if (this.chosen !== null) this.addMenu(figure, body);
    const name = `${this.title}. The arrow keys go from point to point.`;
    this.plot = add(body, "div", { class: "plot", tabindex: 0, role: "application", "aria-label": name });
    this.readout = add(body, "output");
    this.legend = add(body, "div", { class: "legend" });
    this.numbers = add(figure, "details");
    for (const type of ["pointerdown", "pointermove"]) this.plot.addEventListener(type, (event) => this.pointAt(event));
    this.plot.addEventListener("keydown", (event) => this.press(event));
    this.plot.addEventListener("focus", () => this.select(this.point ?? this.lines[0].at(-1)));
    new ResizeObserver(() => this.plot.clientWidth && this.plot.clientWidth !== this.width && this.draw()).observe(this.plot);
  }

  addMenu(figure, body) {
    const bar = add(body, "div", { class: "bar" });
    this.menu = add(bar, "select", { "aria-label": `What "${this.title}" shows` });
    this.series.forEach((series, index) => add(this.menu, "option", { value: index }, series.name));
    this.menu.addEventListener("change", () => choose(figure, this.key, this.menu.value));
    if (this.series.length <= 6) return;
    const options = [...this.menu.options];
    const filter = add(bar, "input", { type: "search", placeholder: `Filter ${whole(options.length)}`, "aria-label": "Filter the menu" });
    filter.addEventListener("input", () => {
      const [found, before] = [options.filter((option) => matches(option.text, filter.value)), options[this.index]];
      this.menu.replaceChildren(...found);
      if (found.length) choose(figure, this.key, (found.includes(before) ? before : found[0]).value);
    });
  }

  apply(choices) {
    const asked = Number(choices.get(this.key) ?? NaN);
    this.index = this.chosen !== null && this.series[asked] ? asked : this.chosen;
    if (this.menu) this.menu.value = this.index;
    this.shown = this.index === null ? this.series : [this.series[this.index]];
    this.lines = this.shown.map((series, line) => this.pointsOf(series, line));
    this.points = this.lines.flat().filter((point) => point.series.style !== "limit");
    this.point = null;
    this.readout.textContent = "Touch a point, or use the arrow keys, for its numbers.";
    this.listNumbers();
    this.drawLegend();
    this.draw();
  }

  pointsOf(series, line) {
    const points = series.x.map((x, at) => {
      const [y, spread, old, label] = [series.y, series.spread, series.old, series.labels].map((list) => list?.[at]);
      return { series, line, x, y, spread, old, label, stale: series.stale?.includes(at) };
    });
    // A line has a point at each mark, with the value that held then, so that the mark can be read too.
    for (const x of this.marked.filter((x) => x > series.x[0] && !series.x.includes(x))) {
      const before = points.findLastIndex((point) => point.x < x);
      points.splice(before + 1, 0, { ...points[before], x, held: true });
    }
    return points.filter((point) => point.y !== null);
  }

  // A point's series, its place, its value, and what else there is to say of it.
  describe({ series, x, y, spread, old, label, stale, held }) {
    const said = (axis, value) => `${FORMATS[axis.unit](value)}${axis.unit === "count" ? ` ${axis.label}` : ""}`;
    const run = this.runs[x];
    const events = this.marked.includes(x) ? run.events.filter((event) => event.kind in MARKS) : [];
    const remarks = [
      spread == null ? "" : `spread ${spread}%`,
      held ? "not measured in this run" : "",
      old ? `was ${said(this.y, old)}` : "",
      stale ? "stale: its last measurement gave no good time" : "",
      ...events.map((event) => `${event.kind}: ${event.text}`),
    ];
    const place = run ? `${run.date}, run ${run.id}` : this.x.label === "size x" ? `x = ${whole(x)}` : said(this.x, x);
    return [`${series.name} ${label ?? ""}`.trim(), place, said(this.y, y), remarks.filter(Boolean).join("; ")];
  }

  listNumbers() {
    this.numbers.replaceChildren();
    add(this.numbers, "summary", {}, "Numbers");
    const body = add(add(add(this.numbers, "div", { class: "numbers", tabindex: 0 }), "table"), "tbody");
    for (const point of this.points) {
      const [row, [name, place, value, remarks]] = [add(body, "tr"), this.describe(point)];
      add(add(row, "td", {}, `${name}, ${place} `), "small", {}, remarks);
      add(row, "td", { class: "n" }, value);
    }
  }

  drawLegend() {
    this.legend.replaceChildren();
    const entry = (key, text, style = "") => {
      const line = add(this.legend, "span");
      add(line, "b", { style }, key);
      line.append(` ${text}`);
    };
    if (!this.menu) this.shown.forEach((series, line) => entry("●", series.name, this.colour(line)));
    if (this.points.some((point) => point.old)) entry("╌", "in the database compared with");
    if (this.points.some((point) => point.stale)) entry("○", "stale");
    const kinds = new Set(this.marked.flatMap((x) => this.runs[x].events.map((event) => event.kind)));
    for (const kind in MARKS) if (kinds.has(kind)) entry(MARKS[kind], kind);
  }

  colour(line) {
    return `color: var(${this.shown[line].style === "limit" ? "--text" : `--series-${line}`})`;
  }

  draw() {
    const width = (this.width = this.plot.clientWidth);
    const height = Math.round(Math.max(220, Math.min(280, width * 0.5)));
    this.plot.replaceChildren();
    const svg = (this.svg = add(this.plot, "svg", { width, height, "aria-hidden": true }));
    const all = this.lines.flat();
    const sizes = [...new Set([...all.map((point) => point.x), ...this.marked, ...(this.runs ? [this.runs.length - 1] : [])])];
    // The newest time holds for a little longer, so that it shows as a level.
    const x = scale(this.x, sizes, MARGIN.left, width - MARGIN.right - (this.runs ? 20 : 0));
    const heights = all.flatMap((point) => [point.y, point.old ?? point.y]);
    const y = scale(this.y, heights, height - MARGIN.bottom, MARGIN.top, this.y.log ? 0.3 : 0);
    for (const point of all) Object.assign(point, { left: x(point.x), top: y(point.y) });
    this.drawAxes(x, y, sizes.sort((one, other) => one - other), height);
    this.lines.forEach((points, line) => this.drawLine(add(svg, "g", { style: this.colour(line) }), points, y));
    this.ring = add(svg, "circle", { class: "ring", r: 0 });
    if (this.point) this.select(this.point);
  }

  drawAxes(x, y, sizes, height) {
    const [floor, right] = [height - MARGIN.bottom, this.width - MARGIN.right];
    const text = (attributes, words) => add(this.svg, "text", { "text-anchor": "middle", ...attributes }, words);
    const upright = (value, name) => add(this.svg, "line", { class: name, x1: x(value), x2: x(value), y1: MARGIN.top, y2: floor });
    for (const tick of y.ticks) {
      add(this.svg, "line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(tick), y2: y(tick) });
      text({ class: "y", x: MARGIN.left - 6, y: y(tick), dy: 4, "text-anchor": "end" }, FORMATS[this.y.unit](tick));
    }
    const days = this.runs && new Set(sizes.map((size) => this.runs[size].date.slice(0, 10))).size;
    const label = this.runs ? (size) => this.runs[size].date.slice(0, days > 3 ? 10 : 16) : FORMATS[this.x.unit];
    // Ticks stand at the measured sizes, except where each dot has a size of its own.
    for (const tick of spacedTicks(this.shown[0].style === "dots" ? x.ticks : sizes, x, label, this.width)) {
      upright(tick.value, "grid");
      text({ class: "x", x: tick.centre, y: floor + 16 }, tick.text);
    }
    for (const at of this.marked) {
      upright(at, "mark");
      const letters = new Set(this.runs[at].events.map((event) => MARKS[event.kind] ?? ""));
      text({ class: "mark", x: x(at), y: MARGIN.top - 5 }, [...letters].join(""));
    }
    const title = (axis) => `${axis.label}${axis.log ? ", log scale" : ""}`;
    text({ x: (MARGIN.left + right) / 2, y: height - 4 }, title(this.x));
    text({ transform: `translate(9 ${(MARGIN.top + floor) / 2}) rotate(-90)` }, title(this.y));
  }

  drawLine(group, points, y) {
    const { style } = points[0].series;
    if (style === "steps") {
      const steps = points.map((point) => `H${point.left}V${point.top}`).join("");
      add(group, "path", { class: "line", d: `M${points[0].left},${points[0].top}${steps}H${this.width - MARGIN.right}` });
    } else if (style !== "dots") {
      const old = points.filter((point) => point.old).map((point) => `${point.left},${y(point.old)}`);
      add(group, "polyline", { class: "old", points: old.join(" ") });
      add(group, "polyline", { class: style, points: points.map((point) => `${point.left},${point.top}`).join(" ") });
    }
    for (const point of style === "limit" ? [] : points) {
      const r = point.stale ? 5 : style === "dots" || points.length <= 30 ? 3 : points.length <= 120 ? 1.6 : 0;
      if (r && !point.held) add(group, "circle", { class: point.stale ? "stale" : style, cx: point.left, cy: point.top, r });
    }
  }

  select(point) {
    this.point = point;
    for (const [name, value] of [["cx", point.left], ["cy", point.top], ["r", 7]]) this.ring.setAttribute(name, value);
    const [name, place, value, remarks] = this.describe(point);
    this.readout.replaceChildren();
    add(this.readout, "b", {}, value);
    this.readout.append(` at ${place}`);
    add(this.readout, "small", {}, [name, remarks].filter(Boolean).join("; "));
  }

  pointAt({ clientX, clientY }) {
    const { left, top } = this.svg.getBoundingClientRect();
    const away = (point) => Math.hypot(left + point.left - clientX, top + point.top - clientY);
    this.select(this.points.reduce((best, point) => (away(point) < away(best) ? point : best)));
  }

  // Left and right go along a line, and up and down to the same place on another.
  press(event) {
    const lines = this.lines.filter((points) => points[0].series.style !== "limit");
    const from = this.point ?? lines[0].at(-1);
    const [own, at] = [lines[from.line], lines[from.line].indexOf(from)];
    const across = (step) => {
      const away = (point) => Math.abs(point.left - from.left);
      return lines.at((from.line + step) % lines.length).reduce((best, point) => (away(point) < away(best) ? point : best));
    };
    const moves = { ArrowLeft: own[at - 1], ArrowRight: own[at + 1], Home: own[0], End: own.at(-1), ArrowUp: across(-1), ArrowDown: across(1) };
    if (!(event.key in moves) || event.altKey) return;
    event.preventDefault();
    this.select(moves[event.key] ?? from);
  }
}

WIDGETS.set(".chart", (figure) => {
  const chart = new Chart(figure);
  return (choices) => chart.apply(choices);
});
