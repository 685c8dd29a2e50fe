// Draws the JSON of `tempra inspect`. A model's text enters the page as text nodes alone.
"use strict";
const $ = (id) => document.getElementById(id);
const { title, engine } = JSON.parse($("data").textContent);
const layers = engine.layers;
const ROW = 22, LANE = 10, MOST_LANES = 16;
const COLOURS = new Map([["fp64", "#7a5af8"], ["fp32", "#2e77d0"], ["tf32", "#22a7c9"],
  ["fp16", "#1f9d66"], ["bf16", "#7da62b"], ["fp8", "#e58a1f"], ["int8", "#d9534f"]]);

const colour = (precision) => COLOURS.get(precision) ?? "#98a2b3";
const chosen = (layer) => layer.candidates.find((it) => it.tactic === layer.tactic);
const times = layers.map((layer) => chosen(layer)?.time_us ?? 0);
const most = (values) => values.reduce((a, b) => Math.max(a, b), 0);
const total = times.reduce((a, b) => a + b, 0);
const slowest = most(times);

const formatTime = (us) => !us ? "-" : us < 1000 ? `${us.toFixed(1)} µs` : `${(us / 1000).toFixed(2)} ms`;
const share = (us) => total ? `, ${(100 * us / total).toFixed(1)}% of the time` : "";

function formatBytes(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function formatTensor({ dtype, shape }) {
  return `${dtype}[${shape?.map((size) => size.name ?? size).join(", ") ?? "..."}]`;
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children) element.append(child);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS($("graph").namespaceURI, tag), attributes, children);

function drawHeader() {
  document.title = $("title").textContent = title;
  const nodes = new Set(layers.flatMap((layer) => layer.nodes)).size;
  const ports = (side) => side.map((it) => `${it.name}: ${formatTensor(it)}`).join(", ");
  $("summary").textContent = [
    `${engine.device}, ${engine.plans[0].name}`,
    `${layers.length} layers from ${nodes} nodes`,
    total ? `${formatTime(total)} as tuned` : "not timed",
    `${formatBytes(engine.memory.weights)} of weights`,
    `${formatBytes(engine.memory.arena)} of arena`,
    `${ports(engine.inputs)} → ${ports(engine.outputs)}`,
  ].join(" · ");
  for (const precision of new Set(layers.map((layer) => layer.precision))) {
    const own = times.filter((_, i) => layers[i].precision === precision);
    const swatch = html("i", { class: "swatch", style: `background: ${colour(precision)}` });
    const text = `${precision}: ${own.length} layer${own.length === 1 ? "" : "s"}`;
    $("legend").append(html("span", {}, swatch, text + share(own.reduce((a, b) => a + b))));
  }
}

function drawChart(id, values, format, paint) {
  const chart = fill($(id), { viewBox: `0 0 ${layers.length || 1} 100`, preserveAspectRatio: "none" }, []);
  const peak = most(values);
  const width = layers.length < 400 ? 0.85 : 1;
  $(`${id}-scale`).textContent = peak ? `up to ${format(peak)}` : "";
  values.forEach((value, i) => {
    const height = peak ? 100 * value / peak : 0;
    chart.append(svg("rect", { x: i, y: 100 - height, width, height, fill: paint(layers[i]) },
      svg("title", {}, `${layers[i].name}: ${format(value)}`)));
  });
  chart.append(svg("rect", { class: "cursor", width, height: 100 }));
  chart.onclick = (event) => {
    const box = chart.getBoundingClientRect();
    const index = Math.floor((event.clientX - box.left) / box.width * layers.length);
    if (layers[index]) select(index, true);
  };
}

// A result keeps its lane down to its last reader, which takes the leftmost lane that is then free.
function drawGraph() {
  const lastReader = layers.map((_, i) => i);
  layers.forEach((layer, i) => layer.reads.forEach((from) => { lastReader[from] = i; }));
  const busyUntil = [];
  const xs = layers.map((_, i) => {
    const free = busyUntil.findIndex((end) => end <= i);
    const lane = free < 0 ? Math.min(busyUntil.length, MOST_LANES - 1) : free;
    busyUntil[lane] = Math.max(busyUntil[lane] ?? 0, lastReader[i]);
    return (lane + 1) * LANE;
  });
  const y = (i) => (i + 0.5) * ROW;
  const edges = layers.flatMap((layer, i) => layer.reads.map((from) =>
    `M${xs[from]} ${y(from)}V${y(i) - ROW / 2}Q${xs[from]} ${y(i)} ${xs[i]} ${y(i)}`));
  const dots = layers.map((layer, i) =>
    svg("circle", { cx: xs[i], cy: y(i), r: 3.5, fill: colour(layer.precision) }));
  fill($("graph"), { width: most(xs) + 1.5 * LANE, height: layers.length * ROW },
    [svg("path", { d: edges.join("") }), ...dots]);
}

const rows = layers.map((layer, i) => {
  const bar = `width: ${slowest ? 100 * times[i] / slowest : 0}%; background: ${colour(layer.precision)}`;
  const row = html("div", { class: "row" },
    html("span", { title: layer.name }, layer.name),
    html("span", { class: "dim", title: layer.tactic }, layer.tactic),
    html("span", {}, layer.precision),
    html("span", { class: "number" }, formatTime(times[i])),
    html("div", { class: "bar", style: bar }));
  row.onclick = () => select(i, false);
  return row;
});

function arrange() {
  const wanted = $("filter").value.toLowerCase();
  const order = layers.map((_, i) => i);
  if ($("order").value === "time") order.sort((a, b) => times[b] - times[a]);
  for (const i of order) {
    const { name, tactic, precision, nodes } = layers[i];
    rows[i].hidden = ![name, tactic, precision, ...nodes].some((it) => it.toLowerCase().includes(wanted));
    $("rows").append(rows[i]);
  }
  const whole = !wanted && $("order").value === "run";
  $("graph").style.display = whole ? "" : "none";
  $("list").style.setProperty("--graph", `${whole ? $("graph").getAttribute("width") : 4}px`);
}

function candidateTable(layer) {
  const ranked = [...layer.candidates].sort((a, b) => (a.time_us ?? 1e30) - (b.time_us ?? 1e30));
  const head = html("tr", {}, html("th", {}, "Candidate"),
    ...["Time", "Workspace"].map((it) => html("th", { class: "number" }, it)));
  return html("table", {}, head, ...ranked.map((it) => html("tr", { class: it === chosen(layer) ? "chosen" : "" },
    html("td", {}, it.tactic, html("div", { class: "dim" }, it.rejected ?? "")),
    html("td", { class: "number" }, formatTime(it.time_us)),
    html("td", { class: "number" }, formatBytes(it.workspace)))));
}

function select(index, scroll) {
  const layer = layers[index];
  document.querySelector(".row.chosen")?.classList.remove("chosen");
  rows[index].classList.add("chosen");
  if (scroll) $("list").scrollTop = rows[index].offsetTop - $("list").clientHeight / 2;
  for (const cursor of document.querySelectorAll(".cursor")) cursor.setAttribute("x", index);
  const fact = (label, text) => text ? [html("p", {}, html("span", { class: "dim" }, `${label} `), text)] : [];
  const copies = (layer.copies ?? []).map((it) => `${formatBytes(it.bytes)} from ${it.from} to ${it.to}`);
  $("detail").replaceChildren(
    html("h2", {}, layer.name),
    html("p", {}, `${layer.precision} on ${layer.device}${share(times[index])} → `,
      layer.results.map(formatTensor).join(", ")),
    ...fact("Kept wide:", layer.kept),
    ...fact("Copies:", copies.join(", ")),
    ...fact("Reads:", layer.reads.map((from) => layers[from].name).join(", ")),
    ...fact("Nodes:", layer.nodes.join(", ")),
    ...(layer.candidates.length ? [candidateTable(layer)] : fact("Runs as:", layer.tactic)));
}

drawHeader();
drawChart("time", times, formatTime, (layer) => colour(layer.precision));
drawChart("memory", layers.map((it) => it.live_bytes + (chosen(it)?.workspace ?? 0)), formatBytes,
  () => "#8794a8");
drawGraph();
arrange();
$("filter").oninput = $("order").onchange = arrange;
if (layers.length) select(times.indexOf(slowest), true);
