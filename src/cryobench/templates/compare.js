// Any two models side by side. Every interval was computed by cryobench, and is only looked up here.
const FIRST_SCENES = 100;
// As in the other plots, an axis of mIoU spans at least this many points.
const LEAST_SPAN = 10;
const SIDES = [["A", "#1f8fd0"], ["B", "#e69f00"]];

const signed = (value) => (value > 0 ? "+" : "") + (value + 0).toFixed(2);

function tableRow(name, ...cells) {
  const named = make("td", { className: "text pinned" }, name);
  return make("tr", {}, named, ...cells.map((cell) => (cell instanceof Node ? cell : make("td", {}, cell))));
}

function verdict([, low, high], limit) {
  return limit || (low > 0 ? "A is ahead" : high < 0 ? "B is ahead" : "could be chance");
}

function sceneScores(model) {
  const view = new DataView(Uint8Array.from(atob(model.scenes), (c) => c.charCodeAt(0)).buffer);
  return Array.from({ length: view.byteLength / 2 }, (_, place) => view.getUint16(2 * place, true) / 100);
}

// `lines` are [name, colour, points]. With `bars`, each point is a bar from zero.
function sketch(title, xLabel, lines, [low, high], bars = false) {
  const draw = (tag, attributes, text = "") => {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.textContent = text;
    return element;
  };
  const last = Math.max(1, ...lines.map(([, , points]) => points.at(-1)?.[0] ?? 0));
  const x = (value) => 44 + (290 * value) / last;
  const y = (value) => 170 - (140 * (value - low)) / (high - low || 1);
  const chart = draw("svg", { class: "sketch", viewBox: "0 0 355 210", role: "img", "aria-label": title });
  chart.append(draw("text", { x: 44, y: 16, "font-weight": "bold" }, title));
  for (const level of [low, (low + high) / 2, high]) {
    chart.append(draw("line", { x1: 44, x2: 334, y1: y(level), y2: y(level), stroke: "var(--rule)" }));
    chart.append(draw("text", { x: 38, y: y(level) + 4, "text-anchor": "end" }, +level.toPrecision(3)));
  }
  for (const end of [0, last]) chart.append(draw("text", { x: x(end), y: 186, "text-anchor": "middle" }, end));
  chart.append(draw("text", { x: 189, y: 202, "text-anchor": "middle" }, xLabel));
  lines.forEach(([name, colour, points], place) => {
    const outline = bars ? [[0, 0], ...points.flatMap(([at, value]) => [[at - 1, value], [at, value]]), [last, 0]] : points;
    const corners = outline.map(([at, value]) => `${x(at)},${y(value)}`).join(" ");
    const dashes = place ? "5 3" : "none";
    chart.append(bars ? draw("polygon", { points: corners, fill: colour }) : draw("polyline", { points: corners, stroke: colour, "stroke-width": 2, "stroke-dasharray": dashes }));
    chart.append(draw("text", { x: 304 + 20 * place, y: 16, fill: colour, "font-weight": "bold" }, name));
  });
  return chart;
}

function curveSketches(pair) {
  return ["validation mIoU", "training loss"].flatMap((title, kind) => {
    const lines = SIDES.map((side, place) => [...side, pair[place].curves?.[kind] ?? []]);
    const values = lines.flatMap(([, , points]) => points.map(([, value]) => value));
    if (lines.every(([, , points]) => points.length < 2)) return [];
    const high = Math.max(...values);
    const top = Math.max(LEAST_SPAN, 10 * Math.ceil(high / 10));
    const limits = kind ? [0, high] : [Math.min(10 * Math.floor(Math.min(...values) / 10), top - LEAST_SPAN), top];
    return [sketch(title, "epoch", lines, limits)];
  });
}

function pairPictures(dataset, pair) {
  const examples = [...document.querySelectorAll(".examples")].find((own) => own.dataset.dataset === dataset.name);
  if (!examples) return ["There are no pictures of this dataset."];
  const rows = [...examples.querySelectorAll(".example")].flatMap((example, place) =>
    pair.map((model, side) => {
      const pictures = picturesIn(examples)[place];
      const letter = `${SIDES[side][0]}. `;
      if (!Object.hasOwn(pictures.models, model.pictured)) return make("p", {}, `${letter}Left out, to keep this page small.`);
      const copy = example.cloneNode(true);
      copy.querySelector("h4").prepend(letter);
      showModel(copy, pictures, model.pictured);
      return copy;
    }),
  );
  return [...rows, examples.querySelector(".legend").cloneNode(true)];
}

function startComparing(data) {
  const [first, second, where] = ["model-a", "model-b", "compared-dataset"].map((id) => document.getElementById(id));
  const fill = (selector, children) => document.querySelector(selector).replaceChildren(...children);
  const allScenes = document.getElementById("all-scenes");

  function byDataset(a, b) {
    const gaps = data.gaps[`${Math.min(a, b)} ${Math.max(a, b)}`];
    const score = (model) => (model ? (model.flagged ? "†" : "") + model.miou.toFixed(2) : "no score");
    const names = data.datasets.map((dataset) => dataset.name);
    return (names.length > 1 ? [...names, "average"] : names).map((name, place) => {
      const scores = [a, b].map((model) => (place < names.length ? score(data.datasets[place].models[model]) : ""));
      const gap = gaps?.[place];
      if (!gap) return tableRow(name, "–", make("td", { className: "text" }, a === b ? "the same model" : "a score is missing"), ...scores);
      const [own, overScenes] = gap.map(([value, ...ends]) => (a < b ? [value, ...ends] : [-value, ...ends.reverse().map((end) => -end)]));
      const span = ([, low, high]) => `${signed(low)} to ${signed(high)}`;
      const beside = overScenes ? [make("br"), make("small", {}, `${data.overScenes}: ${span(overScenes)}`)] : [];
      const said = make("td", { className: "text" }, verdict(own, data.limits[place]), ...beside);
      return tableRow(name, signed(own[0]) + (own.length > 1 ? ` (${span(own)})` : ""), said, ...scores);
    });
  }

  function show(scenesShown) {
    const [a, b] = [first, second].map((select) => Number(select.value));
    const dataset = data.datasets[where.value];
    const pair = [dataset.models[a], dataset.models[b]];
    fill("#by-dataset tbody", byDataset(a, b));
    if (!pair.every(Boolean)) {
      fill("#scene-tally", ["One of the two has no score on this dataset."]);
      for (const part of ["#pair-charts", "#by-scene tbody", "#pair-pictures > div"]) fill(part, []);
      return;
    }
    const [ours, theirs] = pair.map(sceneScores);
    const scenes = dataset.scenes.map((name, place) => ({ name, place, gap: ours[place] - theirs[place] }));
    const [ahead, behind] = [1, -1].map((sign) => scenes.filter(({ gap }) => sign * gap > 0).length);
    fill("#scene-tally", [`A is ahead in ${ahead} of ${scenes.length} scenes, and B in ${behind}.`]);
    const falling = scenes.map(({ gap }) => gap).sort((p, q) => q - p);
    const reach = (LEAST_SPAN / 2) * Math.ceil(Math.max(1, falling[0], -falling.at(-1)) / (LEAST_SPAN / 2));
    const bars = [["", SIDES[0][1], falling.map((gap, place) => [place + 1, gap])]];
    fill("#pair-charts", [sketch("mIoU of A minus B", "scenes, from A's best to B's best", bars, [-reach, reach], true), ...curveSketches(pair)]);
    const largest = scenes.sort((p, q) => Math.abs(q.gap) - Math.abs(p.gap)).slice(0, scenesShown);
    fill("#by-scene tbody", largest.map(({ name, place, gap }) => tableRow(name, signed(gap), ours[place].toFixed(2), theirs[place].toFixed(2))));
    allScenes.hidden = largest.length === scenes.length;
    fill("#pair-pictures > div", pairPictures(dataset, pair));
  }

  for (const select of [first, second, where]) {
    select.autocomplete = "off";
    select.addEventListener("change", () => show(FIRST_SCENES));
  }
  allScenes.addEventListener("click", () => show(Infinity));
  show(FIRST_SCENES);
}

const pairs = document.getElementById("pairs");
if (pairs) startComparing(JSON.parse(pairs.textContent));
