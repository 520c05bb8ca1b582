// The cards with the run's model, hyperparameters, settings and hardware.

const hardwareFields = () => [
  ["gpu", "GPU", String],
  ["vram_total", "GPU memory", bytesText],
  ["driver", "Driver", String],
  ["cpu", "CPU", String],
  ["cores", "Cores", countText],
  ["ram_total", "RAM", bytesText],
  ["system", "System", String],
  ["python", "Python", String],
  ["torch", "PyTorch", String],
];
const MOST_NAMED_HOSTS = 4;

function showModel(store, scope) {
  const { model } = store.parts;
  const container = byId("model-view");
  byId("model").hidden = !model || !scope.isRun;
  if (!model) return;
  drawWhenSeen(container, {
    inputs: () => [model],
    draw: () => drawModel(container, model),
  });
}

function showDetails(store, scope) {
  const { about, status } = store.parts;
  if (!isOutdated(byId("hardware"), about, scope.key, status.checkpoint)) return;
  const saved = status.checkpoint ? [["latest checkpoint", status.checkpoint]] : [];
  for (const [id, pairs] of [
    ["metadata", about.metadata],
    ["settings", [...about.settings, ...saved]],
  ]) {
    byId(id).hidden = !pairs.length;
    byId(id)
      .querySelector("dl")
      .replaceChildren(...pairNodes(pairs));
  }
  const kinds = hardwareKinds(about.hardware, scope.members);
  byId("hardware").hidden = !kinds.length;
  const nodes = kinds.flatMap(({ members, pairs }) => [
    element("h3", {}, ownersText(members)),
    element("dl", {}, ...pairNodes(pairs)),
  ]);
  byId("hardware")
    .querySelector(".scroller")
    .replaceChildren(...nodes);
}

function pairNodes(pairs) {
  return pairs.flatMap(([name, value]) => {
    const text = String(value);
    return [
      element("dt", {}, name),
      element("dd", text.length > 16 ? { class: "wide" } : {}, text),
    ];
  });
}

/** Workers with the same hardware are listed together. */
function hardwareKinds(byRank, members) {
  const kinds = new Map();
  for (const member of members) {
    const hardware = byRank[member.rank] ?? {};
    const known = hardwareFields().filter(([field]) => field in hardware);
    const pairs = known.map(([field, label, text]) => [label, text(hardware[field])]);
    const key = JSON.stringify(pairs);
    if (!kinds.has(key)) kinds.set(key, { pairs, members: [] });
    kinds.get(key).members.push(member);
  }
  return [...kinds.values()].filter(({ pairs }) => pairs.length);
}

function ownersText(members) {
  if (members.length === 1) return workerText(members[0]);
  const hosts = [...new Set(members.map((member) => member.host))];
  const where =
    hosts.length > MOST_NAMED_HOSTS ? pluralText(hosts.length, "host") : hosts.join(", ");
  return `${members.length} workers on ${where}`;
}
