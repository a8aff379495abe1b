// Light or dark: the system's choice, until the user makes another.

const NAME = "megatune-theme";
const system = matchMedia("(prefers-color-scheme: dark)");

export const theme = () => localStorage.getItem(NAME) ?? (system.matches ? "dark" : "light");

export function switchTheme() {
  localStorage.setItem(NAME, theme() === "dark" ? "light" : "dark");
  apply();
}

function apply() {
  document.documentElement.dataset.theme = theme();
  dispatchEvent(new Event("themechange"));
}

system.addEventListener("change", apply);
addEventListener("storage", ({ key }) => key === NAME && apply());
apply();
