// Draws a ModelView. Nodes run down a column in the order in which they ran, and go on in the
// next column where the card is wide enough. Residual edges pass on the right of the nodes, and
// other branches on the left. Every name is untrusted, and is only ever set as text.

function drawModel(container, model) {
  "use strict";

  const BOX = { width: 200, height: 34, slim: 20, gap: 13, pad: 8, spine: 16 };
  const FRAME = { head: 19, inset: 5, foot: 5 };
  const LANE = { step: 8, margin: 5, mostWidth: 56 };
  const MIN_COLUMN_HEIGHT = 160;
  // What it costs to end a column in the middle of these, in pixels of height that it has to save.
  const CUT = { edge: 40, frame: 25, folded: 130 };
  const SCROLL_BAR_WIDTH = 12;
  const HOTTEST_PERCENT = 62; // More colour than this would drown the text.

  const nodes = model.nodes || [];
  const groups = model.groups || [];
  const edges = model.edges || [];
  const slowest = Math.max(0, ...nodes.map((node) => node.time_s || 0));
  const chains = nodes.map((node) => ancestry(node.group));
  const ruler = document.createElement("canvas").getContext("2d");
  const family = getComputedStyle(container).fontFamily || "sans-serif";

  // Elements and text

  function html(tag, className, text) {
    const element = document.createElement(tag);
    element.className = className;
    if (text !== undefined) element.textContent = text;
    return element;
  }

  function add(parent, tag, attributes, text) {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    if (text !== undefined) element.textContent = text;
    parent.append(element);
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

  function whole(number) {
    return (number || 0).toLocaleString("en-US");
  }

  function brief(number) {
    return number.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 });
  }

  function duration(seconds) {
    const [scale, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
    return `${Number((seconds * scale).toPrecision(seconds * scale >= 100 ? 3 : 2))} ${unit}`;
  }

  function timeInFull(item) {
    if (item.time_s == null) return "";
    const share = model.forward_s ? `, ${Math.round((100 * item.time_s) / model.forward_s)}%` : "";
    return `${duration(item.time_s)} per forward pass${share}`;
  }

  function shapeOf(node) {
    return node.shape ? node.shape.join("×") || "scalar" : "";
  }

  function joined(parts, separator) {
    return parts.filter(Boolean).join(separator);
  }

  // The groups round something, outermost first.
  function ancestry(index) {
    const chain = [];
    for (let at = index; at != null; at = groups[at].parent) chain.unshift(at);
    return chain;
  }

  function localName(name, chain) {
    const outer = chain.map((at) => `${groups[at].name}.`).findLast((to) => name.startsWith(to));
    if (!outer) return name;
    // A bare index reads better after the name of its container.
    const local = name.slice(outer.length);
    return /^\d/.test(local) ? `${outer.split(".").at(-2)}.${local}` : local;
  }

  function roleOf(node) {
    return node.role || "module";
  }

  function isSlim(node) {
    return !["module", "parameter"].includes(roleOf(node));
  }

  // Layout

  function sharedDepth(a, b) {
    let depth = 0;
    while (depth < chains[a].length && chains[a][depth] === chains[b][depth]) depth++;
    return depth;
  }

  // Places nodes `from` up to `to` down one column, with the frames round them.
  function stack(from, to) {
    const rows = [];
    const frames = [];
    const open = [];
    let y = 0;
    const closeTo = (depth) => {
      while (open.length > depth) open.pop().bottom = y += FRAME.foot;
    };
    for (let at = from; at < to; at++) {
      if (at > from) {
        closeTo(sharedDepth(at - 1, at));
        y += !edges.length ? 5 : open.length < chains[at].length ? BOX.gap - 5 : BOX.gap;
      }
      while (open.length < chains[at].length) {
        const depth = open.length;
        const continued = at > 0 && depth < sharedDepth(at - 1, at);
        open.push({ group: chains[at][depth], depth, top: y, continued });
        frames.push(open[depth]);
        y += FRAME.head;
      }
      const height = isSlim(nodes[at]) ? BOX.slim : BOX.height;
      rows.push({ at, top: y, bottom: y + height, middle: y + height / 2 });
      y += height;
    }
    closeTo(0);
    return { rows, frames, height: y };
  }

  // Where columns start: even heights, cutting as few edges and frames as possible.
  function breaks(count) {
    const { rows, height } = stack(0, nodes.length);
    const tops = [0, ...rows.slice(0, -1).map((row) => row.bottom), height];
    const cutCosts = nodes.map((_, at) => {
      if (at === 0) return 0;
      const cut = edges.filter((edge) => edge.source < at && at <= edge.target);
      const open = chains[at].slice(0, sharedDepth(at - 1, at));
      const folded = open.filter((group) => groups[group].repeat > 1);
      return CUT.edge * cut.length + CUT.frame * open.length + CUT.folded * folded.length;
    });
    let best = [{ cost: 0, starts: [] }];
    for (let column = 0; column < count; column++) {
      const next = [];
      best.forEach((before, from) => {
        for (let to = from + 1; to <= nodes.length; to++) {
          // Over all columns this sums to about their height, and to least when they are even.
          const cost = before.cost + (tops[to] - tops[from]) ** 2 / height + cutCosts[from] / count;
          if (!next[to] || cost < next[to].cost) next[to] = { cost, starts: [...before.starts, from] };
        }
      });
      best = next;
    }
    return best[nodes.length];
  }

  // A strip that edges run along. Those from one source share a lane, and short ones go inside.
  function channel() {
    const spans = new Map();
    let step = LANE.step;
    return {
      book(source, a, b) {
        const span = spans.get(source) || { low: a, high: a };
        span.low = Math.min(span.low, a, b);
        span.high = Math.max(span.high, a, b);
        spans.set(source, span);
      },
      // Assigns the lanes, and gives the strip's width.
      settle() {
        const lanes = [];
        const clear = (one, other) => one.high < other.low || other.high < one.low;
        for (const span of [...spans.values()].sort((a, b) => a.high - a.low - (b.high - b.low))) {
          span.lane = lanes.findIndex((lane) => lane.every((other) => clear(span, other)));
          if (span.lane < 0) span.lane = lanes.push([]) - 1;
          lanes[span.lane].push(span);
        }
        step = Math.min(LANE.step, LANE.mostWidth / lanes.length);
        return lanes.length ? LANE.margin + lanes.length * step : 0;
      },
      offset: (source) => LANE.margin + (spans.get(source).lane + 1) * step,
    };
  }

  // Books the edge's lanes, and returns what gives its corners once the columns have their places.
  function route(edge, from, to, columns, overhead) {
    const { source, target } = edge;
    const [start, end] = [from.column, to.column];
    const spine = (column) => column.x + BOX.spine;
    const next = target === source + 1;
    if (start === end && next) return () => [[spine(start), from.bottom], [spine(end), to.top]];

    const leave = next ? start.height + 9 : from.middle + 4;
    const arrive = next ? -12 : to.middle - (isSlim(nodes[target]) ? 0 : 4);
    if (start === end) {
      const strip = edge.residual ? start.right : start.left;
      strip.book(source, leave + 1, arrive);
      return () => {
        const side = start.x + (edge.residual ? BOX.width : 0);
        const lane = side + (edge.residual ? 1 : -1) * strip.offset(source);
        return [[side, leave], [lane, leave], [lane, arrive], [side, arrive]];
      };
    }

    const before = columns[end.index - 1];
    const high = -20;
    start.gutter.book(source, leave, before === start ? arrive : high);
    if (before !== start) {
      before.gutter.book(source, high, arrive);
      overhead.book(source, start.index, before.index);
    }
    return () => {
      const [up, down] = [start, before].map((at) => at.gutterX + at.gutter.offset(source));
      const over = before === start ? null : -10 - overhead.offset(source);
      return [
        ...(next ? [[spine(start), from.bottom], [spine(start), leave]] : [[start.x + BOX.width, leave]]),
        [up, leave],
        ...(over === null ? [] : [[up, over], [down, over]]),
        [down, arrive],
        ...(next ? [[spine(end), arrive], [spine(end), to.top]] : [[end.x, arrive]]),
      ];
    };
  }

  function layOut(count) {
    const { starts, cost } = breaks(count);
    const columns = starts.map((from, index) => ({
      index,
      ...stack(from, starts[index + 1] ?? nodes.length),
      left: channel(),
      right: channel(),
      gutter: channel(),
    }));
    const rows = columns.flatMap((column) => column.rows.map((row) => ({ ...row, column })));
    const overhead = channel();
    const routes = edges.map((edge) =>
      route(edge, rows[edge.source], rows[edge.target], columns, overhead),
    );
    let x = 2;
    for (const column of columns) {
      const depth = Math.max(0, ...column.frames.map((frame) => frame.depth + 1));
      column.outerX = x;
      column.x = x + depth * FRAME.inset + column.left.settle();
      column.gutterX = column.x + BOX.width + column.right.settle() + depth * FRAME.inset;
      x = column.gutterX + (column.index < count - 1 ? column.gutter.settle() + 13 : 2);
    }
    const top = count > 1 && edges.length ? -15 - overhead.settle() : -2;
    const bottom = Math.max(...columns.map((column) => column.height)) + (count > 1 ? 12 : 2);
    const [width, height] = [Math.ceil(x), Math.ceil(bottom - top)];
    return { columns, rows, routes, top, width, height, cost };
  }

  function layOutWithin(room) {
    const worthwhile = Math.floor(stack(0, nodes.length).height / MIN_COLUMN_HEIGHT);
    const most = Math.min(worthwhile, nodes.length, Math.floor(room / BOX.width));
    let best = layOut(1);
    for (let count = 2; count <= most; count++) {
      const layout = layOut(count);
      // A little shrinking beats a lost column.
      if (layout.width <= room * 1.1 && layout.cost < best.cost) best = layout;
    }
    return best;
  }

  // Painting

  function paintFrame(svg, column, frame) {
    const group = groups[frame.group];
    const folded = group.repeat > 1;
    const inset = frame.depth * FRAME.inset;
    const holder = add(svg, "g", { class: `model-frame${folded ? " model-folded" : ""}` });
    const repeats = folded && `${group.repeat} times, ${group.parallel ? "side by side" : "in turn"}`;
    add(holder, "title", {}, joined([group.name, group.kind, repeats, timeInFull(group)], "\n"));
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
    const name = localName(group.name, ancestry(group.parent));
    const aside = frame.continued ? "continued" : group.parallel && "side by side";
    const title = joined([name, aside || group.kind], " · ") || "repeated";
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
    const classes = ["model-node", `model-is-${roleOf(node)}`, frozen && "model-frozen"];
    const holder = add(svg, "g", { class: joined([...classes, timed && "model-timed"], " ") });
    if (timed && slowest) {
      holder.style.setProperty("--model-heat", `${(HOTTEST_PERCENT * node.time_s) / slowest}%`);
    }
    const notes = [frozen, node.shared && "shared"];
    const weights = node.parameters && joined([`${whole(node.parameters)} parameters`, ...notes], ", ");
    const tip = [node.name, node.kind, shapeOf(node), weights, timeInFull(node)];
    add(holder, "title", {}, joined(tip, "\n"));
    const slim = isSlim(node);
    add(holder, "rect", { x, y: top, width: BOX.width, height: bottom - top, rx: slim ? 10 : 5 });
    if (slim) {
      // The place of a lone argument or result says nothing.
      const alone = nodes.filter((other) => other.role === node.role).length === 1;
      const name = node.name === node.kind || (alone && node.name === "0") ? "" : node.name;
      paintLine(holder, x, top + 14, joined([node.kind, name], " "), shapeOf(node), true);
      return;
    }
    const count = node.parameters && brief(node.parameters);
    const time = timed && duration(node.time_s);
    const needed = widthOf(node.kind, true) + widthOf(joined([count, time], " · ")) + 6;
    const crowded = timed && needed > BOX.width - 2 * BOX.pad;
    const name = joined([localName(node.name, chains[at]), ...notes], " · ");
    paintLine(holder, x, top + 14.5, node.kind, joined([!crowded && count, time], " · "), true);
    paintLine(holder, x, top + 27.5, name, joined([crowded && count, shapeOf(node)], " · "), false);
  }

  function paint(stage, room) {
    const { columns, rows, routes, top, width, height } = layOutWithin(room);
    const scale = Math.max(0.85, Math.min(1, room / width));
    stage.replaceChildren();
    const svg = add(stage, "svg", {
      class: "model-graph",
      viewBox: `0 ${top} ${width} ${height}`,
      width: Math.floor(width * scale),
      height: Math.floor(height * scale),
      role: "img",
      "aria-label": `The modules of ${model.label}`,
    });
    for (const column of columns) for (const frame of column.frames) paintFrame(svg, column, frame);
    edges.forEach((edge, at) => paintEdge(svg, edge, routes[at]()));
    for (const row of rows) paintNode(svg, row);
  }

  // The parts of the card

  function heading() {
    const digest = html("code", "model-digest", model.digest.slice(0, 12));
    digest.title = `SHA-256 of the structure: ${model.digest}`;
    const counts = html("span", "model-counts");
    for (const name of ["parameters", "trainable", "frozen"]) {
      const count = html("span", "model-count");
      count.append(html("b", "model-figure", whole(model[name])), ` ${name}`);
      counts.append(count);
    }
    const head = html("div", "model-head");
    head.append(html("strong", "model-label", model.label), digest, counts);
    return head;
  }

  function graph() {
    const stage = html("div", "model-stage");
    stage.tabIndex = 0; // So that the keyboard can scroll it.
    let width = container.clientWidth;
    paint(stage, width - SCROLL_BAR_WIDTH);
    // The card may be hidden now, or change its width. Painting inside the callback would count
    // as a resize loop.
    const watcher = new ResizeObserver(() =>
      requestAnimationFrame(() => {
        if (stage.parentNode !== container) return watcher.disconnect();
        // Not the stage's own width, which a repaint can change by ending the need to scroll.
        if (container.clientWidth === width) return;
        width = container.clientWidth;
        if (width) paint(stage, width - SCROLL_BAR_WIDTH);
      }),
    );
    watcher.observe(stage);
    return stage;
  }

  // As an image, the drawing can run no script and load nothing.
  function ownDrawing() {
    const bytes = new TextEncoder().encode(model.svg);
    const image = html("img", "model-drawing");
    image.alt = `A drawing of ${model.label}`;
    const binary = Array.from(bytes, (byte) => String.fromCharCode(byte)).join("");
    image.src = `data:image/svg+xml;base64,${btoa(binary)}`;
    const stage = html("div", "model-stage");
    stage.append(image);
    return stage;
  }

  function legend() {
    const keys = html("div", "model-legend");
    const key = (swatch, text, before = "") => {
      const entry = html("span", "model-key", before);
      entry.append(html("span", `model-swatch model-swatch-${swatch}`), text);
      keys.append(entry);
    };
    if (edges.some((edge) => edge.residual)) key("residual", "residual or skip");
    const folded = groups.some((group) => group.repeat > 1);
    if (folded) key("folded", "repeated, first shown");
    if (nodes.some((node) => node.frozen)) key("frozen", "frozen");
    if (slowest) key("heat", duration(slowest) + (folded ? ", all repeats together" : ""), "0");
    if (model.passes) {
      const total = model.forward_s != null && `forward pass ${duration(model.forward_s)}`;
      keys.append(html("span", "model-key", joined([total, `mean of ${model.passes} timed`], ", ")));
    }
    return keys;
  }

  const parts = [heading()];
  if (model.svg) parts.push(ownDrawing());
  // Next to the user's own drawing, a second one is worth its room only for the times.
  if (nodes.length && (!model.svg || slowest)) {
    parts.push(graph(), legend(), ...(model.notes || []).map((note) => html("p", "model-note", note)));
  }
  container.replaceChildren(...parts);
}
