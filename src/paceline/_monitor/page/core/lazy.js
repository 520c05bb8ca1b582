// Costly drawing waits until its element is in view, and is done again only if its inputs change.

const NEAR_VIEW_PX = 100;

const lazyDrawings = new Map();
const viewObserver = new IntersectionObserver(drawSoon, { rootMargin: `${NEAR_VIEW_PX}px` });
let isDrawingDue = false;

/** `inputs` gives a list of all that the drawing depends on. */
function drawWhenSeen(node, drawing) {
  if (!lazyDrawings.has(node)) viewObserver.observe(node);
  lazyDrawings.set(node, drawing);
  drawSoon();
}

function stopDrawing(node) {
  lazyDrawings.delete(node);
  viewObserver.unobserve(node);
}

function drawSoon() {
  if (isDrawingDue) return;
  isDrawingDue = true;
  requestAnimationFrame(() => setTimeout(drawNext)); // After the next paint.
}

/** One drawing for each frame, so that scrolling and typing get their turn in between. */
function drawNext() {
  isDrawingDue = false;
  for (const [node, drawing] of lazyDrawings) {
    if (!isNearView(node) || !isOutdated(node, ...drawing.inputs())) continue;
    // To the back of the queue, or on a slow machine updates would starve the last ones.
    lazyDrawings.delete(node);
    lazyDrawings.set(node, drawing);
    drawSoon();
    drawing.draw();
    return;
  }
  document.body.dataset.ready ??= "true";
}

function isNearView(node) {
  const { top, bottom, width } = node.getBoundingClientRect();
  return width > 0 && bottom >= -NEAR_VIEW_PX && top <= innerHeight + NEAR_VIEW_PX;
}
