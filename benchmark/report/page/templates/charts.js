// Erasure against retention. Vega's label transform finds each name a free place, trying the nearest first.
const ROLES = { yours: "#d9480f", baseline: "#2563eb", reference: "#7b8496" };
const CURVES = ["#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#4d7c0f"];
const ANCHORS = ["right", "left", "top", "bottom", "top-right", "bottom-right", "top-left", "bottom-left"];
const OFFSETS = [3, 10, 18, 26, 34, 44, 54, 66, 78, 92, 108, 126, 146, 170, 200];

function tradeOff(points, width) {
  const group = (point) => (point.curve === null ? point.role : `${point.curve} (settings)`);
  const groups = [...new Set(points.map(group))];
  const curves = groups.filter((name) => !Object.hasOwn(ROLES, name));
  const colours = groups.map((name) => (curves.includes(name) ? CURVES[curves.indexOf(name) % CURVES.length] : ROLES[name]));
  const floor = Math.max(0, 10 * Math.floor(Math.min(...points.map((point) => point.y)) / 10 - 0.2));
  const height = Math.max(320, 100 + 14 * points.length);
  const x = (field) => ({ scale: "x", field });
  const y = (field) => ({ scale: "y", field });
  const colour = (field) => ({ scale: "colour", field });
  const mark = (type, data, enter, more) => ({ type, from: { data }, encode: { enter }, interactive: false, ...more });
  const cross = (ends) => ({
    type: "rule",
    from: { data: "points" },
    clip: true,
    interactive: false,
    encode: {
      enter: { ...ends, stroke: colour("group"), strokeWidth: { value: 3 } },
      update: { opacity: { signal: "datum.method === pointed ? 0.4 : 0" } },
    },
  });
  const byErasure = { type: "collect", sort: { field: ["x", "y"], order: ["ascending", "descending"] } };
  return {
    $schema: "https://vega.github.io/schema/vega/v6.json",
    width: width - 56,
    height,
    padding: 4,
    signals: [
      { name: "pointed", on: [{ events: "@dots:pointerover", update: "datum.method" }, { events: "@dots:pointerout", update: "null" }] },
    ],
    data: [
      { name: "points", values: points.map((point) => ({ ...point, group: group(point) })) },
      { name: "front", source: "points", transform: [{ type: "filter", expr: "datum.front" }, byErasure] },
      { name: "curves", source: "points", transform: [{ type: "filter", expr: "datum.curve !== null" }, byErasure] },
    ],
    scales: [
      { name: "x", domain: [0, 100], range: [10, width - 76] },
      { name: "y", domain: [floor, 100], zero: false, range: [height - 10, 60] }, // with room for labels above 100
      { name: "colour", type: "ordinal", domain: groups, range: colours },
    ],
    axes: [
      { scale: "x", orient: "bottom", tickCount: 5, title: "erasure →" },
      { scale: "y", orient: "left", tickCount: 5, title: "retention →" },
    ],
    legends: [{ fill: "colour", orient: "bottom", direction: "horizontal", columns: width > 450 ? 4 : 2 }],
    config: {
      axis: { grid: true, gridColor: "#8884", domain: false, ticks: false, labelColor: "#7b8496", titleColor: "#7b8496", labelFontSize: 11 },
      legend: { labelColor: "#7b8496", labelFontSize: 11, offset: 8 },
    },
    marks: [
      mark("line", "front", { x: x("x"), y: y("y"), interpolate: { value: "step-before" }, stroke: { value: "#7b8496" }, strokeWidth: { value: 1 }, strokeDash: { value: [5, 4] } }),
      cross({ x: x("xLo"), x2: x("xHi"), y: y("y") }),
      cross({ x: x("x"), y: y("yLo"), y2: y("yHi") }),
      {
        type: "group",
        from: { facet: { name: "curve", data: "curves", groupby: "curve" } },
        marks: [mark("line", "curve", { x: x("x"), y: y("y"), stroke: colour("group"), strokeWidth: { value: 2 } })],
      },
      mark("symbol", "points", { x: x("x"), y: y("y"), size: { value: 70 }, fill: colour("group"), tooltip: { field: "tip" } }, { name: "dots", interactive: true }),
      mark("text", "dots", { text: { field: "datum.method" }, fill: colour("datum.group"), fontSize: { value: 11 }, fontWeight: { value: 600 } }, {
        name: "labels",
        transform: [{
          type: "label",
          size: { signal: "[width, height]" },
          anchor: OFFSETS.flatMap(() => ANCHORS),
          offset: OFFSETS.flatMap((offset) => ANCHORS.map(() => offset)),
        }],
      }),
      mark("rule", "labels", { x: { field: "x" }, y: { field: "y" }, x2: { field: "datum.x" }, y2: { field: "datum.y" }, stroke: { field: "fill" }, strokeWidth: { value: 0.8 }, opacity: { field: "opacity" } }),
    ],
  };
}

// Closed tabs are drawn too, since they are printed.
const width = Math.min(520, document.querySelector("main").clientWidth - 46);
for (const chart of document.querySelectorAll(".chart")) {
  const spec = tradeOff(JSON.parse(chart.dataset.points), width);
  const { view } = await vegaEmbed(chart, spec, { renderer: "svg", actions: false });
  const crowded = view.data("labels").filter((label) => !label.opacity).map((label) => label.text);
  if (crowded.length) chart.append(`There is no room to label ${crowded.join(", ")}.`);
}
document.body.dataset.drawn = "";
