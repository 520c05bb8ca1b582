// The live page's connection to the run.

const RECONNECT_MS = 3000;

/** Feed the store until the run ends. Each connection begins with the whole history. */
function followRun(store, onUpdate) {
  const source = new EventSource(`events${location.search}`);
  source.onmessage = (event) => {
    store.apply(JSON.parse(event.data));
    if (store.ended) source.close();
    showConnection("");
    onUpdate();
  };
  source.onerror = () => {
    const known = clockText(store.parts.status?.updated);
    const stale = known && ` This is the run as it was at ${known}.`;
    showConnection(`Connection lost, retrying…${stale}`, "warn");
    // The browser retries a broken connection by itself, but not one that the server refused.
    if (source.readyState === EventSource.CLOSED) {
      setTimeout(followRun, RECONNECT_MS, store, onUpdate);
    }
  };
}

function showConnection(text, tone = "quiet") {
  const banner = byId("connection");
  if (!isOutdated(banner, text)) return;
  banner.textContent = text;
  banner.dataset.tone = tone;
  banner.hidden = !text;
}
