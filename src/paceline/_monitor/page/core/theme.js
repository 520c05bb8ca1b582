// Light or dark: the system's choice, unless the reader has made another.

const THEME_KEY = "paceline-theme";
const COLOUR_NAMES = ["card", "ink", "muted", "line", "well", "accent", "bad", "good"];

/** The style sheet's colours as rgb(), for the canvas and plotly. A new theme is a new object. */
let themeColours;

function startTheme(onChange) {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const systemTheme = () => (system.matches ? "dark" : "light");
  let chosen = withStorage((storage) => storage.getItem(THEME_KEY));

  function apply() {
    const theme = chosen || systemTheme();
    document.documentElement.dataset.theme = theme;
    byId("theme").setAttribute("aria-pressed", theme === "dark");
    themeColours = resolveColours([...COLOUR_NAMES, ...ACTIVITIES.map(({ name }) => name)]);
    onChange();
  }

  system.addEventListener("change", apply);
  byId("theme").addEventListener("click", () => {
    const other = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
    chosen = other === systemTheme() ? "" : other;
    withStorage((storage) => storage.setItem(THEME_KEY, chosen));
    apply();
  });
  apply();
}

/** Read colours off an element, because the variables themselves read back as light-dark(...). */
function resolveColours(names) {
  const probe = document.body.appendChild(element("i", { hidden: "" }));
  const colours = {};
  for (const name of names) {
    probe.style.color = `var(--${name})`;
    colours[name] = getComputedStyle(probe).color;
  }
  probe.remove();
  return colours;
}

const translucent = (rgb, alpha) => rgb.replace("rgb(", "rgba(").replace(")", `, ${alpha})`);

function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null; // Browsers may deny it to a file, or to a sandboxed frame.
  }
}
