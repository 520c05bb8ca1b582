// The model's card: its counts, the user's own drawing, the graph and its legend.

function drawModel(container, model) {
  const SCROLL_BAR_WIDTH = 12;

  const { nodes = [], groups = [], edges = [] } = model;
  const slowest = slowestNodeTime(model);
  const family = getComputedStyle(container).fontFamily || "sans-serif";
  const html = (tag, className, ...children) => element(tag, { class: className }, ...children);

  function heading() {
    const digest = html("code", "model-digest", model.digest.slice(0, 12));
    digest.title = `SHA-256 of the structure: ${model.digest}`;
    const counts = html("span", "model-counts");
    for (const name of ["parameters", "trainable", "frozen"]) {
      const count = html("span", "model-count");
      count.append(html("b", "model-figure", countText(model[name])), ` ${name}`);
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
    const paint = () => stage.replaceChildren(modelGraph(model, width - SCROLL_BAR_WIDTH, family));
    paint();
    // The card may be hidden now, or change its width. Painting inside the callback would count
    // as a resize loop.
    const watcher = new ResizeObserver(() =>
      requestAnimationFrame(() => {
        if (stage.parentNode !== container) return watcher.disconnect();
        // Not the stage's own width, which a repaint can change by ending the need to scroll.
        if (container.clientWidth === width) return;
        width = container.clientWidth;
        if (width) paint();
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
    if (slowest) key("heat", briefTimeText(slowest) + (folded ? ", all repeats together" : ""), "0");
    if (model.passes) {
      const total = model.forward_s != null && `forward pass ${briefTimeText(model.forward_s)}`;
      keys.append(html("span", "model-key", joinSome([total, `mean of ${model.passes} timed`], ", ")));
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
