// Paints a ModelView's layout as SVG. Every name is untrusted, and is only ever set as text.

const slowestNodeTime = ({ nodes = [] }) => Math.max(0, ...nodes.map((node) => node.time_s || 0));

/** An SVG element for `room` pixels of width. Its text is measured in the font `family`. */
function modelGraph(model, room, family) {
  const { BOX, FRAME } = MODEL_SIZES;
  const HOTTEST_PERCENT = 62; // More colour than this would drown the text.

  const { nodes, groups = [], edges = [] } = model;
  const slowest = slowestNodeTime(model);
  const ruler = document.createElement("canvas").getContext("2d");

  function add(parent, tag, attributes, text) {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    if (text !== undefined) element.textContent = text;
    parent?.append(element);
    return element;
  }

  // The fonts are those of model.css.
  function widthOf(text, strong) {
    ruler.font = `${strong ? "600 11.5px" : "10px"} ${family}`;
    return ruler.measureText(text).width;
  }

  function fit(text, room, { strong = false, keepEnd = false } = {}) {
    if (widthOf(text, strong) <= room) return text;
    const letters = Array.from(text);
    while (letters.length > 1) {
      if (keepEnd) letters.shift();
      else letters.pop();
      const short = keepEnd ? `…${letters.join("")}` : `${letters.join("")}…`;
      if (widthOf(short, strong) <= room) return short;
    }
    return "";
  }

  function brief(number) {
    return number.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 });
  }

  function timeInFull(item) {
    if (item.time_s == null) return "";
    const share = model.forward_s ? `, ${Math.round((100 * item.time_s) / model.forward_s)}%` : "";
    return `${briefTimeText(item.time_s)} per forward pass${share}`;
  }

  function shapeOf(node) {
    return node.shape ? node.shape.join("×") || "scalar" : "";
  }

  function localName(name, chain) {
    const outer = chain.map((at) => `${groups[at].name}.`).findLast((to) => name.startsWith(to));
    if (!outer) return name;
    // A bare index reads better after the name of its container.
    const local = name.slice(outer.length);
    return /^\d/.test(local) ? `${outer.split(".").at(-2)}.${local}` : local;
  }

  function paintFrame(svg, column, frame) {
    const group = groups[frame.group];
    const folded = group.repeat > 1;
    const inset = frame.depth * FRAME.inset;
    const holder = add(svg, "g", { class: `model-frame${folded ? " model-folded" : ""}` });
    const repeats = folded && `${group.repeat} times, ${group.parallel ? "side by side" : "in turn"}`;
    add(holder, "title", {}, joinSome([group.name, group.kind, repeats, timeInFull(group)], "\n"));
    add(holder, "rect", {
      x: column.outerX + inset,
      y: frame.top,
      width: column.gutterX - column.outerX - 2 * inset,
      height: frame.bottom - frame.top,
      rx: 8,
    });
    const y = frame.top + 13;
    const left = column.x + BOX.spine + 8;
    let right = column.x + BOX.width;
    if (folded) {
      const text = `×${group.repeat}`;
      const width = widthOf(text, true) + 10;
      const badge = add(holder, "g", { class: "model-repeat" });
      add(badge, "rect", { x: right - width, y: y - 10.5, width, height: 14, rx: 7 });
      add(badge, "text", { x: right - width / 2, y: y + 0.5, class: "model-strong" }, text);
      right -= width + 4;
    }
    const name = localName(group.name, groupsAround(groups, group.parent));
    const aside = frame.continued ? "continued" : group.parallel && "side by side";
    const title = joinSome([name, aside || group.kind], " · ") || "repeated";
    add(holder, "text", { x: left, y, class: "model-small" }, fit(title, right - left));
  }

  function paintEdge(svg, edge, corners) {
    const toward = ([x, y], [toX, toY], most) => {
      const length = Math.hypot(toX - x, toY - y) || 1;
      const part = Math.min(most, length / 2) / length;
      return [x + (toX - x) * part, y + (toY - y) * part];
    };
    const [tip, beforeTip] = [corners.at(-1), corners.at(-2)];
    const bends = corners.slice(1, -1).map((corner, at) => {
      return `L${toward(corner, corners[at], 6)}Q${corner} ${toward(corner, corners[at + 2], 6)}`;
    });
    const holder = add(svg, "g", { class: `model-edge${edge.residual ? " model-residual" : ""}` });
    add(holder, "path", { d: `M${corners[0]}${bends.join("")}L${toward(tip, beforeTip, 4)}` });
    const [dx, dy] = [0, 1].map((axis) => Math.sign(tip[axis] - beforeTip[axis]));
    const barb = (side) => [tip[0] - 5.5 * dx + side * dy, tip[1] - 5.5 * dy + side * dx];
    add(holder, "polygon", { points: `${tip} ${barb(3)} ${barb(-3)}` });
  }

  // One line of a node: the detail on the right gives way only if it would take most of the room.
  function paintLine(holder, x, y, main, detail, strong) {
    const room = BOX.width - 2 * BOX.pad;
    const spare = Math.max(room * 0.62, room - widthOf(main, strong) - 6);
    const shown = fit(detail, spare);
    const text = fit(main, room - (shown ? widthOf(shown) + 6 : 0), { strong, keepEnd: !strong });
    add(holder, "text", { x: x + BOX.pad, y, class: strong ? "model-strong" : "model-small" }, text);
    add(holder, "text", { x: x + BOX.width - BOX.pad, y, class: "model-small model-end" }, shown);
  }

  function paintNode(svg, { at, top, bottom, column: { x } }) {
    const node = nodes[at];
    const timed = node.time_s != null;
    const frozen = node.frozen && (node.frozen < node.parameters ? "partly frozen" : "frozen");
    const classes = ["model-node", `model-is-${nodeRole(node)}`, frozen && "model-frozen"];
    const holder = add(svg, "g", { class: joinSome([...classes, timed && "model-timed"], " ") });
    if (timed && slowest) {
      holder.style.setProperty("--model-heat", `${(HOTTEST_PERCENT * node.time_s) / slowest}%`);
    }
    const notes = [frozen, node.shared && "shared"];
    const weights =
      node.parameters && joinSome([`${countText(node.parameters)} parameters`, ...notes], ", ");
    const tip = [node.name, node.kind, shapeOf(node), weights, timeInFull(node)];
    add(holder, "title", {}, joinSome(tip, "\n"));
    const slim = isSlimNode(node);
    add(holder, "rect", { x, y: top, width: BOX.width, height: bottom - top, rx: slim ? 10 : 5 });
    if (slim) {
      // The place of a lone argument or result says nothing.
      const alone = nodes.filter((other) => other.role === node.role).length === 1;
      const name = node.name === node.kind || (alone && node.name === "0") ? "" : node.name;
      paintLine(holder, x, top + 14, joinSome([node.kind, name], " "), shapeOf(node), true);
      return;
    }
    const count = node.parameters && brief(node.parameters);
    const time = timed && briefTimeText(node.time_s);
    const needed = widthOf(node.kind, true) + widthOf(joinSome([count, time], " · ")) + 6;
    const crowded = timed && needed > BOX.width - 2 * BOX.pad;
    const local = localName(node.name, groupsAround(groups, node.group));
    const name = joinSome([local, ...notes], " · ");
    paintLine(holder, x, top + 14.5, node.kind, joinSome([!crowded && count, time], " · "), true);
    paintLine(holder, x, top + 27.5, name, joinSome([crowded && count, shapeOf(node)], " · "), false);
  }

  const { columns, rows, routes, top, width, height } = layOutModel(model, room);
  const scale = Math.max(0.85, Math.min(1, room / width));
  const svg = add(null, "svg", {
    class: "model-graph",
    viewBox: `0 ${top} ${width} ${height}`,
    width: Math.floor(width * scale),
    height: Math.floor(height * scale),
    role: "img",
    "aria-label": `The modules of ${model.label}`,
  });
  for (const column of columns) for (const frame of column.frames) paintFrame(svg, column, frame);
  edges.forEach((edge, at) => paintEdge(svg, edge, routes[at]));
  for (const row of rows) paintNode(svg, row);
  return svg;
}
