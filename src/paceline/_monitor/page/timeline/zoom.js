// The stretch of time that the timeline shows, and the gestures and keys that move it.

const SHORTEST_SPAN_S = 0.1;
const ZOOM_STEP = 2;

class TimeSpan {
  /** Where the run has got to. */
  end = 1;
  #length = Infinity;
  #to = Infinity; // Infinite while it follows the end.

  constructor(onChange) {
    this.onChange = onChange;
  }

  get length() {
    return Math.min(this.#length, this.end);
  }

  get to() {
    return Math.min(this.#to, this.end);
  }

  get from() {
    return Math.max(0, this.to - this.length);
  }

  get isZoomed() {
    return this.#length < this.end;
  }

  /** `anchor` is the point that stays, from 0 at the left to 1 at the right. */
  zoom(factor, anchor = this.#to === Infinity ? 1 : 0.5) {
    const length = Math.max(SHORTEST_SPAN_S, this.length / factor);
    this.#move(length, this.to - (1 - anchor) * (this.length - length));
  }

  /** By a part of its own length. */
  pan(part) {
    this.#move(this.length, this.to + part * this.length);
  }

  showAll() {
    this.#move(Infinity, Infinity);
  }

  #move(length, to) {
    this.#length = length < this.end ? length : Infinity;
    to = Math.max(length, to);
    this.#to = to < this.end ? to : Infinity;
    this.onChange();
  }
}

function bindSpanControls(stage, span) {
  const anchorAt = (x) => (x - stage.getBoundingClientRect().left) / stage.clientWidth;
  const keys = new Map([
    ["+", () => span.zoom(ZOOM_STEP)],
    ["=", () => span.zoom(ZOOM_STEP)],
    ["-", () => span.zoom(1 / ZOOM_STEP)],
    ["0", () => span.showAll()],
    ["ArrowLeft", () => span.pan(-0.2)],
    ["ArrowRight", () => span.pan(0.2)],
  ]);
  byId("timeline-in").addEventListener("click", keys.get("+"));
  byId("timeline-out").addEventListener("click", keys.get("-"));
  byId("timeline-all").addEventListener("click", keys.get("0"));
  stage.addEventListener("keydown", (event) => {
    if (!keys.has(event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keys.get(event.key)();
  });
  stage.addEventListener("dblclick", (event) => span.zoom(2 * ZOOM_STEP, anchorAt(event.clientX)));

  // A plain wheel is left to scroll the page. A pinch on a touchpad arrives as a wheel with Ctrl.
  const onWheel = (event) => {
    if (event.ctrlKey || event.metaKey) {
      const turn = Math.max(-50, Math.min(50, event.deltaY));
      span.zoom(Math.exp(-turn / 100), anchorAt(event.clientX));
    } else if (span.isZoomed && Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
      span.pan(event.deltaX / stage.clientWidth);
    } else return;
    event.preventDefault();
  };
  stage.addEventListener("wheel", onWheel, { passive: false });

  const pressed = new Map(); // Each pointer's x.
  stage.addEventListener("pointerdown", (event) => {
    if (event.button === 0) pressed.set(event.pointerId, event.clientX);
  });
  addEventListener("pointermove", ({ pointerId, clientX }) => {
    if (!pressed.has(pointerId)) return;
    const before = pressed.get(pointerId);
    const other = [...pressed].find(([id]) => id !== pointerId)?.[1];
    pressed.set(pointerId, clientX);
    if (other === undefined) return span.pan((before - clientX) / stage.clientWidth);
    const apart = (x) => Math.max(20, Math.abs(x - other));
    span.zoom(apart(clientX) / apart(before), anchorAt(other));
  });
  for (const type of ["pointerup", "pointercancel"]) {
    addEventListener(type, (event) => pressed.delete(event.pointerId));
  }
}
