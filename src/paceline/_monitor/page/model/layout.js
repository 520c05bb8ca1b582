// Where a ModelView's nodes, frames and edges go. Nodes run down a column in the order in which
// they ran, and go on in the next column where the card is wide enough. Residual edges pass on the
// right of the nodes, and other branches on the left.

const MODEL_SIZES = {
  BOX: { width: 200, height: 34, slim: 20, gap: 13, pad: 8, spine: 16 },
  FRAME: { head: 19, inset: 5, foot: 5 },
};

const nodeRole = (node) => node.role || "module";
const isSlimNode = (node) => !["module", "parameter"].includes(nodeRole(node));

/** The group with this index and those round it, outermost first. */
function groupsAround(groups, index) {
  const chain = [];
  for (let at = index; at != null; at = groups[at].parent) chain.unshift(at);
  return chain;
}

/** The best layout that is about `room` pixels wide at most. Each route is an edge's corners. */
function layOutModel({ nodes, groups = [], edges = [] }, room) {
  const { BOX, FRAME } = MODEL_SIZES;
  const LANE = { step: 8, margin: 5, mostWidth: 56 };
  const MIN_COLUMN_HEIGHT = 160;
  // What it costs to end a column in the middle of these, in pixels of height that it has to save.
  const CUT = { edge: 40, frame: 25, folded: 130 };

  const chains = nodes.map((node) => groupsAround(groups, node.group));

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
      const height = isSlimNode(nodes[at]) ? BOX.slim : BOX.height;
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
    const arrive = next ? -12 : to.middle - (isSlimNode(nodes[target]) ? 0 : 4);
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

  const worthwhile = Math.floor(stack(0, nodes.length).height / MIN_COLUMN_HEIGHT);
  const most = Math.min(worthwhile, nodes.length, Math.floor(room / BOX.width));
  let best = layOut(1);
  for (let count = 2; count <= most; count++) {
    const layout = layOut(count);
    // A little shrinking beats a lost column.
    if (layout.width <= room * 1.1 && layout.cost < best.cost) best = layout;
  }
  return { ...best, routes: best.routes.map((corners) => corners()) };
}
