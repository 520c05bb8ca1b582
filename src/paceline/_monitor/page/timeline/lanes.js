// Lays out the timeline's lanes, and paints them on its canvas.
// A block is a start, an end, and the seconds for each of ACTIVITIES.

const AXIS_HEIGHT = 20;
const CELL_WIDTH = 4;
const MOST_BLOCKS_IN_CELL = 4;

/** Lanes get thinner as there are more of them, so that a large cohort still fits on a screen. */
const LANE_SIZES = [
  { upTo: 4, height: 42, gap: 4, hostGap: 6 },
  { upTo: 8, height: 28, gap: 4, hostGap: 6 },
  { upTo: 20, height: 17, gap: 2, hostGap: 5 },
  { upTo: Infinity, height: 10, gap: 1, hostGap: 3 },
];

function layOutLanes(members) {
  const { height, gap, hostGap } = LANE_SIZES.find(({ upTo }) => members.length <= upTo);
  const hosts = new Map();
  for (const member of members) hosts.set(member.host, [...(hosts.get(member.host) ?? []), member]);
  const lanes = [];
  let top = AXIS_HEIGHT;
  for (const group of hosts.values()) {
    for (const member of group) {
      lanes.push({ member, top });
      top += height + gap;
    }
    top += hostGap;
  }
  return { hosts, lanes, height, gap, hostGap, bottom: top - hostGap - gap };
}

/** The blocks that overlap a stretch of time. */
function blocksWithin(blocks, from, to) {
  const firstWhere = (test) => {
    let [low, high] = [0, blocks.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (test(blocks[middle])) high = middle;
      else low = middle + 1;
    }
    return low;
  };
  return blocks.slice(
    firstWhere(([, end]) => end > from),
    firstWhere(([start]) => start >= to),
  );
}

/** The stretches from each of a worker's departures to its return. */
function absences(marks, rank, end) {
  const own = marks.filter((mark) => mark.rank === rank);
  return own.flatMap(({ at, kind }, i) =>
    kind === "joined" ? [] : { from: at, to: own[i + 1]?.at ?? end, kind },
  );
}

/** Blocks that crowd into one `cell` of seconds become one, or their colours would blur to mud. */
function mergeCrowded(blocks, cell) {
  const cellOf = ([start, end]) => (end - start < cell ? Math.floor(start / cell) : NaN);
  const merged = [];
  for (let first = 0, last = 1; first < blocks.length; first = last++) {
    while (last < blocks.length && cellOf(blocks[last]) === cellOf(blocks[first])) last++;
    const crowd = blocks.slice(first, last);
    if (crowd.length <= MOST_BLOCKS_IN_CELL) merged.push(...crowd);
    else merged.push(sumOfBlocks(crowd));
  }
  return merged;
}

function sumOfBlocks(blocks) {
  const seconds = ACTIVITIES.map((_, kind) =>
    blocks.reduce((sum, each) => sum + each[2 + kind], 0),
  );
  return [blocks[0][0], blocks.at(-1)[1], ...seconds];
}

/** A block's activities stack from the bottom up. Sizes here are in the screen's own pixels. */
function paintLane(context, blocks, xOf, top, height) {
  const stacked = new Float32Array(blocks.length);
  ACTIVITIES.forEach(({ name }, kind) => {
    context.fillStyle = themeColours[name];
    blocks.forEach((block, index) => {
      const [start, end] = block;
      if (!block[2 + kind] || end <= start) return;
      const floor = stacked[index];
      stacked[index] = Math.min(1, floor + block[2 + kind] / (end - start));
      const [left, y] = [xOf(start), top + height * (1 - stacked[index])];
      context.fillRect(left, y, xOf(end) - left, height * (stacked[index] - floor));
    });
  });
}

function paintTimeline(canvas, store, layout, { from, to, end, width }) {
  const pixels = (length) => Math.round(length * devicePixelRatio);
  canvas.width = pixels(width);
  canvas.height = pixels(layout.bottom);
  const exactX = (at) => canvas.width * Math.max(-0.1, Math.min(1.1, (at - from) / (to - from)));
  const xOf = (at) => Math.round(exactX(at));
  const context = canvas.getContext("2d");
  const fill = (colour, ...box) => {
    context.fillStyle = colour;
    context.fillRect(...box);
  };

  // Blocks that share a pixel add up in it, with no seam. So all else must go beneath them later.
  context.globalCompositeOperation = "lighter";
  const height = pixels(layout.height);
  const cell = (CELL_WIDTH * (to - from)) / width;
  for (const { member, top } of layout.lanes) {
    const blocks = mergeCrowded(blocksWithin(store.lane(member.rank), from, to), cell);
    paintLane(context, blocks, exactX, pixels(top), height);
  }

  context.globalCompositeOperation = "destination-over";
  for (const lane of layout.lanes) {
    const top = pixels(lane.top);
    for (const away of absences(store.parts.marks, lane.member.rank, end)) {
      if (away.kind === "left") continue;
      const [left, length] = [xOf(away.from), xOf(away.to) - xOf(away.from)];
      fill(themeColours.bad, left, top + (height >> 1), length, pixels(1));
      fill(translucent(themeColours.bad, 0.08), left, top, length, height);
    }
    fill(themeColours.well, 0, top, canvas.width, height);
  }
  context.font = `${pixels(11)}px ${getComputedStyle(canvas).fontFamily}`;
  for (const { at, text } of timeTicks(from, to, width)) {
    fill(themeColours.line, xOf(at), pixels(2), pixels(1), canvas.height);
    context.fillStyle = themeColours.muted;
    const left = xOf(at) + pixels(4);
    if (left + context.measureText(text).width <= canvas.width)
      context.fillText(text, left, pixels(12));
  }

  context.globalCompositeOperation = "source-over";
  for (const [at] of store.parts.about.launches.slice(1)) {
    fill(themeColours.ink, xOf(at), pixels(AXIS_HEIGHT - 6), pixels(1), canvas.height);
  }
}
