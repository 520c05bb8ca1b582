// The lists of things that happened, newest first: alerts and notes, and changes of the window.

function showAlerts(store, scope) {
  const { notices, about } = store.parts;
  const card = byId("alerts");
  const shown = notices.filter((notice) => scope.isRun || scope.ranks.has(notice.rank));
  card.hidden = store.isPlainLoop && !shown.length;
  card.querySelector(".empty").hidden = shown.length > 0;
  const dropped = scope.isRun && about.notices_dropped;
  setText(card.querySelector(".aside"), dropped ? `${countText(dropped)} older ones left out` : "");
  const list = card.querySelector("ol");
  list.hidden = !shown.length;
  if (!isOutdated(list, notices, scope.key, spansDays(store))) return;
  showEvents(store, list, shown, ({ kind, text, count }) => ({
    badge: kind,
    tone: NOTICE_TONES[kind] ?? "warn",
    text: count > 1 ? `${text} (${countText(count)} times)` : text,
  }));
}

function showWindowChanges(store, scope) {
  const changes = store.parts.window_changes;
  const box = byId("window-changes");
  box.hidden = !scope.isRun || !changes.length;
  if (!isOutdated(box, changes, spansDays(store))) return;
  showEvents(store, box.querySelector("ol"), changes, (change) => ({
    badge: durationText(change.window_s),
    tone: "busy",
    text: change.reason,
  }));
}

/** Whether the run covers several days, so that a time of day alone would be ambiguous. */
const spansDays = (store) => dayText(store.unixTime(0)) !== dayText(store.parts.status.updated);

function showEvents(store, list, events, describe) {
  const timeText = spansDays(store) ? dayAndClockText : clockText;
  const rows = events.map((event) => ({
    at: event.at,
    time: timeText(store.unixTime(event.at)),
    ...describe(event),
  }));
  syncChildren(list, rows.reverse(), {
    key: (row) => JSON.stringify(row),
    create: ({ at, time, badge, tone, text }) =>
      element(
        "li",
        {},
        element("time", { title: `${stopwatchText(at)} into the run` }, time),
        element("span", { class: "pill", "data-tone": tone }, badge),
        element("p", {}, text),
      ),
  });
}
